"""Naming a plugin by what it computes."""

import dataclasses
import functools
import hashlib
import traceback
import types
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from msgspec.structs import replace

from jaxgpt.config import Model
from jaxgpt.errors import UserError
from jaxgpt.model.layers import numpy_rules
from jaxgpt.parts import Part, Pinned, Registry
from jaxgpt.plugins.contracts import CONTRACTS, Breach, Trial

DIFFERENTIATED = ("model.", "train.loss")


def pin(table: Registry, name: str, part: Part, model: Model) -> Pinned:
    """Check a part against its contract, and add a hash of its program to its name.

    The program shows the helpers and constants that a plugin uses, and none of its comments.
    """
    part = dataclasses.replace(part, apply=frozen(part.apply), specs=frozen(part.specs))
    trial = Trial(table, Pinned.of(name, part), set())
    options = dict(part.options) | dict(model.options)

    def outputs(x: Array, model: Model) -> tuple[Array, Any]:
        leaves = jax.tree.leaves(CONTRACTS[table.key](trial, x, model))
        return sum((jnp.sum(leaf, dtype=jnp.float32) for leaf in leaves), x), leaves

    program = jax.grad(outputs, has_aux=True) if table.key.startswith(DIFFERENTIATED) else outputs
    try:
        lowered = numpy_rules(jax.jit(program).lower)(
            jax.ShapeDtypeStruct((), jnp.float32),
            jax.tree.map(float, replace(model, options=tuple(sorted(options.items())))),
        )
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{table.key} {name!r} {explain(error)}") from error
    digest = hashlib.sha256(f"{lowered.as_text()}{trial.specs}".encode()).hexdigest()[:12]
    over_passes = part.over_passes if "activations" in trial.read else None
    again = functools.partial(pin, table, name, part)
    return Pinned.of(
        f"{name}@{digest}", dataclasses.replace(part, over_passes=over_passes, pin=again)
    )


def frozen(function: Any) -> Any:
    """A copy that keeps today's globals, whatever a notebook's cell assigns to them later."""
    if not isinstance(function, types.FunctionType):
        return function
    names = dict(function.__globals__)
    copy = types.FunctionType(
        function.__code__, names, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    copy.__dict__.update(function.__dict__)
    return copy


def explain(error: Exception) -> str:
    if isinstance(error, Breach):
        return str(error)
    libraries = ("site-packages", str(Path(__file__).parents[1]), "contextlib")
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not any(part in frame.filename for part in libraries)]
    place = f" at line {own[-1].lineno} of {own[-1].filename}" if own else ""
    if isinstance(error, jax.errors.ConcretizationTypeError):
        return f"uses a traced number in Python{place}; use jnp.where, or declare an int or a bool"
    return f"fails{place}: {type(error).__name__}: {str(error).partition(chr(10))[0]}"
