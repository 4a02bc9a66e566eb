"""A config as JAX sees it."""

import dataclasses
from typing import Any

import jax
import numpy as np

import jaxgpt.data.tasks.table  # noqa: F401  It registers the options of the built-in tasks.
from jaxgpt.config import Config, Model, Optim, planned_steps
from jaxgpt.parts import resolved
from jaxgpt.training.loss import Objective


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Recipe:
    """The seed, the steps and the numbers of `model` and `optim` are inputs of the program.

    The rest is structure, which selects the program.
    """

    model: Model
    optim: Optim
    seed: Any
    steps: Any
    objective: Objective = dataclasses.field(metadata={"static": True})
    dropout: bool = dataclasses.field(metadata={"static": True})
    log: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, config: Config) -> "Recipe":
        config = resolved(config)
        model, optim = jax.tree.map(np.float32, (config.model, config.optim))
        train = config.train
        seed, steps = np.uint32(config.seed), np.int32(planned_steps(config))
        objective = Objective(train.loss, train.dtype, train.remat, scores=config.scores)
        return cls(model, optim, seed, steps, objective, config.model.dropout > 0, train.log)
