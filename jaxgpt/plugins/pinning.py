"""Naming a plugin by what it computes."""

import dataclasses
import functools
import hashlib
import types
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from msgspec.structs import replace

from jaxgpt.config import Model
from jaxgpt.errors import UserError
from jaxgpt.model.layers import numpy_rules
from jaxgpt.parts import Part, Pinned, Registry
from jaxgpt.parts.faults import explain
from jaxgpt.plugins.contracts import CONTRACTS, ContractError, Trial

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
    except ContractError as error:
        raise UserError(f"{table.key} {name!r} {error}") from None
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
