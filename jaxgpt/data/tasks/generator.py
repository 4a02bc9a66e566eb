"""Fresh examples inside the compiled loop."""

import dataclasses
import zlib
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxgpt.config import Config, Data
from jaxgpt.data.draws import random_bits
from jaxgpt.data.packing import PADDING, Batch

Arrays = TypeVar("Arrays", Array, np.ndarray)
Make = Callable[[Array, Array], tuple[Array, Array]]
"""From a key and the share of training that is done to a prompt and its answer."""


def prompt_hash(prompts: Arrays) -> Arrays:
    """[..., P] -> a hash in [0, 1) that padding does not change. It takes NumPy or JAX arrays."""
    weights = random_bits(0, "prompt", np.arange(prompts.shape[-1])[::-1]).astype(np.uint32) | 1
    x = ((prompts + 1).clip(0).astype(np.uint32) * weights[None]).sum(-1, dtype=np.uint32)
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):  # MurmurHash3's last mix.
        x = (x ^ x >> shift) * np.uint32(factor)
    return (x >> 8).astype(np.float32) / 2**24


def is_held_out(hashes: Arrays, data: Data) -> tuple[Arrays, Arrays]:
    """For validation, and for the test."""
    return hashes < np.float32(data.valid_share), hashes >= np.float32(1 - data.test_share)


@dataclasses.dataclass(frozen=True)
class Generator:
    """A task with its options. Two are equal if their examples are."""

    digest: str
    data: Data
    padded: bool
    """Whether any prompt has padding."""
    make: Make = dataclasses.field(compare=False)

    def rows(self, seed: ArrayLike, step: ArrayLike, steps: ArrayLike, index: Array) -> Batch:
        """The examples of a step that have these numbers. A held-out prompt is not scored."""
        key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(b"task"))
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(key, step), index)
        progress = jnp.float32(step) / jnp.float32(steps)
        prompts, answers = jax.vmap(self.make, (0, None))(keys, progress)
        valid, test = is_held_out(prompt_hash(prompts), self.data)
        inputs = jnp.concatenate([prompts, answers[:, :-1]], axis=1)
        real = jnp.pad(prompts >= 0, [(0, 0), (0, answers.shape[1] - 1)], constant_values=True)
        targets = jnp.where((valid | test)[:, None], PADDING, answers)
        return Batch(inputs.clip(0), targets, real.astype(jnp.int32) if self.padded else None)

    def whole_step(self, config: Config, step: int) -> Batch:
        seed, index = np.uint32(config.seed), np.arange(config.train.batch)
        return jax.device_get(compiled_rows(self, seed, step, config.train.steps, index))


compiled_rows = jax.jit(Generator.rows, static_argnums=0)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Fresh:
    """A step's `batch` examples, in parts of `rows` for one pass on one device."""

    generator: Generator
    rows: int
    batch: int

    def part(self, seed: Array, step: Array, steps: Array, number: Array) -> Batch:
        index = number * self.rows + jnp.arange(self.rows)
        rows = self.generator.rows(seed, step, steps, index)
        return rows._replace(targets=jnp.where(index[:, None] < self.batch, rows.targets, PADDING))
