"""What is known about a parameter before it exists."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import jax

from jaxgpt.config import Model

Params = dict[str, Any]
Role = Literal["embedding", "hidden", "output", "gain", "bias"]
ROLES = get_args(Role)
MATRICES = ("embedding", "hidden", "output")


class Spec(NamedTuple):
    """A parameter starts as normal noise of spread `std`, around 1 for a gain and otherwise 0.

    Weight decay, Muon and muP go by `role`. Matrices are [..., in, out].
    """

    shape: tuple[int, ...]
    role: Role
    std: float = 0.0


def is_spec(node: Any) -> bool:
    return isinstance(node, Spec)


def map_specs(function: Callable[..., Any], specs: Params, *trees: Params) -> Params:
    return jax.tree.map(function, specs, *trees, is_leaf=is_spec)


def matrix_std(model: Model, fan_in: int, role: Role, last: bool) -> float:
    """The spread under `model.init`. A `last` matrix writes to the residual stream."""
    # Under muP, spreads are those of the base width, and hidden ones then shrink with fan-in.
    fan_in_std = (fan_in / model.widening) ** -0.5
    std = {
        "normal": model.init_std,
        "gpt2": model.init_std * (2 * model.layers) ** -0.5 if last else model.init_std,
        "fan_in": fan_in_std,
        "torch": fan_in_std / 3**0.5,
        "zero": 0.0 if last or role == "output" else fan_in_std,
    }[model.init]
    return std * model.widening**-0.5 if role == "hidden" else std


def linear_spec(
    model: Model, fan_in: int, fan_out: int, *, bias: bool = False, last: bool = False
) -> Params:
    """The parameters of a hidden `linear` layer."""
    weight = Spec((fan_in, fan_out), "hidden", matrix_std(model, fan_in, "hidden", last))
    return {"weight": weight, "bias": Spec((fan_out,), "bias")} if bias else {"weight": weight}


def norm_spec(model: Model) -> Params:
    """The parameters of a `norm`."""
    wanted: dict[Role, bool] = {"gain": model.norm_gain, "bias": model.norm_bias}
    roles = [role for role, on in wanted.items() if on and model.norm != "none"]
    return {role: Spec((model.width,), role) for role in roles}
