"""Adding a part of one's own under a name that configs can use.

`options` declares the part's settings and their defaults. Its functions get those that they name
as keyword arguments, and configs set them as `options.NAME`. Floats are traced.
"""

import dataclasses
import functools
import runpy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal

import optax
from jax import Array

from jaxgpt.config import Option
from jaxgpt.data.tasks.table import TASKS, Task, Tokens, with_held_out
from jaxgpt.errors import UserError, unknown
from jaxgpt.model.attention import ATTENTIONS
from jaxgpt.model.gpt import BLOCKS
from jaxgpt.model.layers import ACTIVATIONS, MLPS, NORMS
from jaxgpt.model.specs import Params
from jaxgpt.parts import Part, Registry
from jaxgpt.parts.faults import explain
from jaxgpt.parts.registry import parameter_names
from jaxgpt.plugins.pinning import pin
from jaxgpt.training.loss import LOSSES
from jaxgpt.training.metrics import METRICS
from jaxgpt.training.optimizers import OPTIMIZERS

Options = Mapping[str, Option] | None
WithExtras = Callable[..., Array | tuple[object, ...]]
OFFERED = ("norm_eps", "drop", "scored", "cache", "roles")


def register_activation(
    name: str, activation: Callable[..., Array], options: Options = None
) -> None:
    """For `model.activation`. One that halves its last axis is gated, and gets twice the input."""
    register(ACTIVATIONS, name, Part(activation), options)


def register_norm(name: str, norm: Callable[..., Array], options: Options = None) -> None:
    """For `model.norm`: [..., D] -> [..., D]. Gain and bias follow it, as the config says."""
    register(NORMS, name, Part(norm), options)


def register_attention(name: str, rule: Callable[..., Array], options: Options = None) -> None:
    """For `model.attention`: `rule(q, k, v, mask)`, with arrays [B, H, T or S, K]."""
    register(ATTENTIONS, name, Part(rule), options)


def register_mlp(
    name: str, specs: Callable[..., Params], apply: WithExtras, options: Options = None
) -> None:
    """For `model.mlp`: `specs(model)` gives one block's `Spec`s, for `apply(params, x, model)`.

    After its output, `apply` may give a term for the loss and a dict of values to log.
    """
    register(MLPS, name, Part(apply, specs), options)


def register_block(
    name: str, specs: Callable[..., Params], apply: WithExtras, options: Options = None
) -> None:
    """For `model.block`: as for an MLP, but `apply(params, x, view, model)` is the whole block."""
    register(BLOCKS, name, Part(apply, specs), options)


def register_optimizer(
    name: str, build: Callable[..., optax.GradientTransformation], options: Options = None
) -> None:
    """For `optim.name`: `build(optim)`. Its numbers are traced, and `lr` is this step's rate."""
    register(OPTIMIZERS, name, Part(build), options)


def register_loss(name: str, loss: Callable[..., Array], options: Options = None) -> None:
    """For `train.loss`: logits [B, T, V] and targets [B, T] -> a loss for each position [B, T]."""
    register(LOSSES, name, Part(loss), options)


def register_metric(
    name: str,
    metric: Callable[..., Array],
    options: Options = None,
    *,
    over_passes: Literal["mean", "max"] = "mean",
) -> None:
    """For `train.log`: a `Step` -> a scalar.

    One that reads `step.activations` is measured on each pass, and combined `over_passes`.
    """
    if over_passes not in (reductions := ("mean", "max")):
        raise unknown("over_passes", str(over_passes), reductions)
    register(METRICS, name, Part(metric, over_passes=over_passes), options)


def register_task(
    name: str,
    make: Callable[..., tuple[Array, Array]],
    tokens: Tokens,
    options: Options = None,
    *,
    size: Callable[..., int] | None = None,
) -> None:
    """For `data.task`: `make(key, progress)` gives the ids of a prompt and of its answer.

    `tokens` is the text of each id. With a `size`, the task has so many examples, and `make` gets
    an example's number in place of a key.
    """
    task = Task(make, tokens=tokens, size=size)
    defaults = checked(TASKS, name, task, options, *filter(callable, (tokens, size)))
    defaults = defaults if size else with_held_out(defaults)
    TASKS.register(name, dataclasses.replace(task, options=defaults))


def register(table: Registry, name: str, part: Part, options: Options) -> None:
    part = dataclasses.replace(part, options=checked(table, name, part, options))
    table.register(name, dataclasses.replace(part, pin=functools.partial(pin, table, name, part)))


def checked(
    table: Registry, name: str, part: Part, options: Options, *more: Callable[..., object]
) -> dict[str, Option]:
    """The defaults of the options, for a part that may have `more` functions."""
    if not callable(part.apply) or "@" in name:
        raise UserError(
            f"cannot register {table.key} {name!r}; give a name without @, and a function"
        )
    defaults = {key: getattr(v, "item", lambda v=v: v)() for key, v in (options or {}).items()}
    for key, default in defaults.items():
        if not key.isidentifier() or type(default) not in (bool, int, float, str):
            raise UserError(
                f"{table.key} {name!r} declares the option {key!r} as {default!r}; give it a name "
                "that Python allows, and a float, int, bool or string"
            )
        if key in OFFERED:
            raise UserError(
                f"{table.key} {name!r} declares the option {key!r}, a keyword that jaxgpt itself "
                "passes; rename it"
            )
        # It would vary nothing, in silence.
        if not any({key, "**"} & parameter_names(f) for f in (part.apply, part.specs, *more) if f):
            raise UserError(
                f"{table.key} {name!r} declares the option {key!r}, but has no argument of that "
                "name; add one"
            )
    return defaults


def load_plugin(path: str | Path) -> None:
    """Run a Python file that calls the functions above."""
    if not Path(path).is_file():
        raise UserError(f"there is no plugin file {path}; check the path")
    try:
        runpy.run_path(str(path), run_name=Path(path).stem)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"the plugin file {path} {explain(error)}") from error
