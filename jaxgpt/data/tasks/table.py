"""What a task is, and the built-in ones."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxgpt.config import Option
from jaxgpt.errors import UserError
from jaxgpt.parts import Part, Registry

Tokens = Sequence[str] | Callable[..., Sequence[str]]
HELD_OUT = ("valid", "test")


@dataclasses.dataclass(frozen=True, eq=False)
class Task(Part):
    """`apply(key, progress)` makes an example. Each function gets the options that it names."""

    tokens: Tokens = ()
    """The text of each id."""
    size: Callable[..., int] | None = None
    """How many examples a finite task has. Its `apply` gets an example's number for a key."""


def with_held_out(options: Mapping[str, Option]) -> dict[str, Option]:
    """A whole number such as `digits` gets `valid_digits` and `test_digits`; 0 for the same."""
    whole = [name for name, default in options.items() if type(default) is int]
    return {f"{split}_{name}": 0 for split in HELD_OUT for name in whole} | dict(options)


def addition(key: Array, progress: Array, digits: int, curriculum: float) -> tuple[Array, Array]:
    """`047+385=` gives `2340`: the sum, from its lowest digit.

    Over the first share `curriculum` of training, the operands grow from one digit to all.
    """
    if digits < 1:
        raise UserError("options.digits must be 1 or more")
    draws = jax.random.uniform(key, (2 * digits + 1,))
    grown = jnp.minimum(progress / max(curriculum, 1e-9), 1)
    length = jnp.where(
        progress < curriculum, jnp.ceil(draws[0] * (1 + grown * (digits - 1))), digits
    )
    a, b = (10 * draws[1:].reshape(2, digits)).astype(jnp.int32) * (jnp.arange(digits) < length)
    # A column gets a carry if the nearest lower one that does not add up to 9 adds up to more.
    columns = jnp.append(a + b, 0)
    lower = jnp.tri(digits + 1, k=-1, dtype=bool) & (columns != 9)
    carry = jnp.where(lower, 2 * jnp.arange(digits + 1) + (columns > 9), 0).max(-1) % 2
    return jnp.hstack([a[::-1], 10, b[::-1], 11]), (columns + carry) % 10


OPERATIONS = {"add": jnp.add, "subtract": jnp.subtract, "multiply": jnp.multiply}


def modular(number: Array, progress: Array, modulus: int, operation: str) -> tuple[Array, Array]:
    """`100 20 =` gives `7`, modulo 113. Each number is one token."""
    if operation not in OPERATIONS:
        raise UserError(f"options.operation must be one of {', '.join(OPERATIONS)}")
    a, b = jnp.divmod(number, modulus)
    return jnp.hstack([a, b, modulus]), OPERATIONS[operation](a, b)[None] % modulus


def recall(key: Array, progress: Array, pairs: int, symbols: int) -> tuple[Array, Array]:
    """`k3 v1 k0 v7 k3` gives `v1`: pairs of a key and a value, then one of the keys again."""
    if not 1 <= pairs <= symbols:
        raise UserError("options.pairs must be from 1 to options.symbols, since keys are distinct")
    order, draws = jnp.split(jax.random.uniform(key, (symbols + pairs + 1,)), [symbols])
    keys = jax.lax.top_k(order, pairs)[1]
    values = symbols + (symbols * draws[1:]).astype(jnp.int32)
    asked = (pairs * draws[0]).astype(jnp.int32)
    return jnp.append(jnp.stack([keys, values], 1), keys[asked]), values[asked][None]


TASKS = Registry(
    "data.task",
    addition=Task(
        addition, tokens="0123456789+=", options=with_held_out({"digits": 3, "curriculum": 0.0})
    ),
    modular=Task(
        modular,
        tokens=lambda modulus: [*map(str, range(modulus)), "="],
        size=lambda modulus: modulus**2,
        options={"modulus": 113, "operation": "add"},
    ),
    recall=Task(
        recall,
        tokens=lambda symbols: [f"{kind}{i}" for kind in "kv" for i in range(symbols)],
        options=with_held_out({"pairs": 4}) | {"symbols": 32},
    ),
)
