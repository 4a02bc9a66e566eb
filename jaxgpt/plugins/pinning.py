"""Naming a plugin by what it computes."""

import dataclasses
import functools
import hashlib
import os
import sysconfig
import traceback
import types
from pathlib import Path
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, errors
from msgspec.structs import replace

from jaxgpt.config import Model
from jaxgpt.errors import UserError
from jaxgpt.model.layers import numpy_rules
from jaxgpt.parts import Part, Pinned, Registry
from jaxgpt.plugins.contracts import CONTRACTS, Breach, Trial

DIFFERENTIATED = ("model.", "train.loss")
Function = TypeVar("Function")


def pin(table: Registry, name: str, part: Part, model: Model) -> Pinned:
    """Check a part against its contract, and add a hash of its program to its name.

    The program shows the helpers and constants that a plugin uses, and none of its comments.
    """
    part = dataclasses.replace(part, apply=frozen(part.apply), specs=frozen(part.specs))
    trial = Trial(table, Pinned.of(name, part), set())
    options = dict(part.options) | dict(model.options)

    def outputs(x: Array, model: Model) -> tuple[Array, list[Array]]:
        leaves = jax.tree.leaves(CONTRACTS[table.key](trial, x, model))
        return sum((jnp.sum(leaf, dtype=jnp.float32) for leaf in leaves), x), leaves

    program = jax.grad(outputs, has_aux=True) if table.key.startswith(DIFFERENTIATED) else outputs
    try:
        lowered = numpy_rules(jax.jit(program).lower)(
            jax.ShapeDtypeStruct((), jnp.float32),
            # The values do not matter, and under a caller's `jit` they are not known.
            jax.tree.map(lambda _: 1.0, replace(model, options=tuple(sorted(options.items())))),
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


def frozen(function: Function) -> Function | types.FunctionType:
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
    libraries = (sysconfig.get_path("stdlib"), f"{Path(__file__).parents[1]}{os.sep}", "<frozen")
    own = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(libraries) and "site-packages" not in frame.filename
    ]
    place = f" at line {own[-1].lineno} of {own[-1].filename}" if own else ""
    if isinstance(error, errors.TracerArrayConversionError):
        return f"gives a traced array to NumPy{place}; use jax.numpy"
    if isinstance(error, errors.ConcretizationTypeError | errors.TracerIntegerConversionError):
        return f"uses a traced number in Python{place}; use jnp.where, or declare an int or a bool"
    return f"fails{place}: {type(error).__name__}: {str(error).partition(chr(10))[0]}"
