"""Adding a part of one's own under a name that configs can use."""

import runpy
from collections.abc import Callable
from pathlib import Path

import optax
from jax import Array

from jaxgpt.config import Model, Optim
from jaxgpt.errors import UserError
from jaxgpt.model.attention import ATTENTIONS, Rule
from jaxgpt.model.layers import ACTIVATIONS, MLP, MLPS, NORMS
from jaxgpt.model.specs import Params
from jaxgpt.training.optimizers import OPTIMIZERS, Optimizer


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
