"""Adding a part of one's own under a name that configs can use."""

import hashlib
import runpy
from collections.abc import Callable
from pathlib import Path

import jax
import optax
from jax import Array

from jaxgpt.config import Config, Model, Optim, flatten, override
from jaxgpt.data.packing import Batch
from jaxgpt.errors import UserError
from jaxgpt.model.attention import ATTENTIONS, Rule
from jaxgpt.model.layers import ACTIVATIONS, MLP, MLPS, NORMS
from jaxgpt.model.registry import Registry
from jaxgpt.model.specs import Params
from jaxgpt.training.optimizers import OPTIMIZERS, Optimizer
from jaxgpt.training.step import Recipe, compiled_step, start


def register_activation(name: str, activation: Callable[[Array], Array]) -> None:
    """For `model.activation`. One that halves its last axis is gated, and gets twice the input."""
    ACTIVATIONS.register(name, activation)


def register_norm(name: str, norm: Callable[[Array], Array]) -> None:
    """For `model.norm`: [..., D] -> [..., D]. Gain and bias follow it, as the config says."""
    NORMS.register(name, norm)


def register_mlp(
    name: str, specs: Callable[[Model], Params], apply: Callable[[Params, Array, Model], Array]
) -> None:
    """For `model.mlp`: a dict of `Spec`s for one block, and `apply(params, x, model)`."""
    MLPS.register(name, MLP(specs, apply))


def register_attention(name: str, rule: Rule) -> None:
    """For `model.attention`: `rule(q, k, v, mask)`, with arrays [B, H, T or S, K]."""
    ATTENTIONS.register(name, rule)


def register_optimizer(name: str, build: Callable[[Optim], optax.GradientTransformation]) -> None:
    """For `optim.name`. The numbers that `build` gets are traced, and `lr` is this step's rate."""
    OPTIMIZERS.register(name, Optimizer(lambda optim, roles: build(optim)))


def load_plugin(path: str | Path) -> None:
    """Run a Python file that calls the functions above."""
    if not Path(path).is_file():
        raise UserError(f"there is no plugin file {path}; check the path")
    runpy.run_path(str(path), run_name=Path(path).stem)


def uses_plugins(config: Config) -> bool:
    """Whether the config names a part that is not built in. An unknown name is an error."""
    settings = flatten(config)
    tables: list[Registry] = [ACTIVATIONS, NORMS, MLPS, ATTENTIONS, OPTIMIZERS]
    for table in tables:
        table[settings[table.key]]
    return any(settings[table.key] not in table.built_in for table in tables)


def plugin_digest(config: Config) -> str:
    """A hash of what a config's plugins compute; empty if it has none.

    It is taken from the lowered program, so it sees the helpers and constants that a plugin uses
    and is blind to comments. Another JAX or backend may give another hash.
    """
    if not uses_plugins(config):
        return ""
    ids = jax.ShapeDtypeStruct((1, config.model.context), "int32")
    program = jax.jit(lambda recipe, batch: compiled_step(start(recipe), batch))
    text = program.lower(
        Recipe.of(override(config, train={"remat": False})), Batch(ids, ids)
    ).as_text()
    return hashlib.sha256(text.encode()).hexdigest()
