"""Where a backend wants the same mathematics written another way."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array

Function = TypeVar("Function", bound=Callable[..., Any])

MOST_ONE_HOT = 1024
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")

Inlined = Literal["nothing", "sums", "products"]
INLINED = jax.make_user_context("nothing")
"""What XLA will write out itself, and not call a library for, in the program being traced."""

keep = jax.lax.optimization_barrier


def platform() -> str:
    return jax.default_backend()


def core_count() -> int:
    """The cores that this process may use. A container's quota can be far below the machine's."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, CPU_QUOTA.read_text().split())
        return min(cores, -(-quota // period))
    return cores


def true_float32(function: Function) -> Function:
    """GPUs and TPUs round the inputs of a float32 product unless they are told not to."""

    @functools.wraps(function)
    def exact(*args: Any, **kwargs: Any) -> Any:
        if platform() == "cpu" or jax.config.values["jax_default_matmul_precision"]:
            return function(*args, **kwargs)
        with jax.default_matmul_precision("float32"):
            return function(*args, **kwargs)

    return cast(Function, exact)


@true_float32
def lookup(table: Array, ids: Array) -> Array:
    """`table[ids]`. Its gradient is a scatter, which crawls on an accelerator when ids collide."""
    if platform() == "cpu" or len(table) > MOST_ONE_HOT:
        return table[ids]
    return jax.nn.one_hot(ids, len(table), dtype=table.dtype) @ table


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` for [..., M, K] and [..., K, N], with equal leading axes."""
    if INLINED.value != "nothing" and a.ndim > 2 and a.shape[-2] == 1:
        return (a.mT * b).sum(-2, keepdims=True)  # One query per head: several times faster so.
    if INLINED.value == "products":
        return padded_matmul(a, b)
    old_cpu = platform() == "cpu" and jax.__version_info__ < (0, 11)
    return upright_matmul(a, b, False) if old_cpu else a @ b


def padded_matmul(a: Array, b: Array) -> Array:
    """With zeros that make each row 1, 2, 4, 8 or a multiple of 16 long.

    On jax 0.10, LLVM never finishes writing out some products whose rows have another length.
    """
    inner, columns = (-size % min(16, 1 << (size - 1).bit_length()) for size in b.shape[-2:])
    if not inner and not columns:
        return upright_matmul(a, b, True)
    leading = [(0, 0)] * (a.ndim - 2)
    wide_a = jnp.pad(a, [*leading, (0, 0), (0, inner)])
    wide_b = jnp.pad(b, [*leading, (0, inner), (0, columns)])
    return upright_matmul(wide_a, wide_b, True)[..., : b.shape[-1]]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def upright_matmul(a: Array, b: Array, both: bool) -> Array:
    """A product whose left factor, or `both`, is never a transpose; nor in its gradient.

    XLA writes out only tiny products with both factors upright, and jax 0.10 has fast kernels
    only for an upright left one. The barriers keep XLA from folding the transposes back in.
    """
    return keep(a) @ keep(b) if both else a @ b


@upright_matmul.defjvp
def upright_tangent(both: bool, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    """The usual tangent, in the forms that `jax.grad` transposes into upright products."""
    (a, b), (da, db) = primals, tangents
    through_a = jnp.einsum("...mk,...nk->...mn", keep(da), keep(b.mT)) if both else da @ b
    # With `both`, the first form stays upright only for plain matrices. Otherwise, whichever form
    # transposes less.
    if (a.ndim == 2) if both else (b.shape[-2] <= b.shape[-1]):
        through_b = jnp.einsum("...km,...kn->...mn", keep(a.mT), keep(db))
    else:
        through_b = keep(jnp.einsum("...nk,...mk->...nm", keep(db.mT), keep(a) if both else a)).mT
    tangent = through_a + through_b
    return upright_matmul(a, b, both), keep(tangent) if both else tangent


def spread(vector: Array, rows: int) -> Array:
    """A gain or bias [D], to go with a matrix [rows, D]."""
    return vector[None] if INLINED.value == "nothing" else spread_by_product(vector, rows)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def spread_by_product(vector: Array, rows: int) -> Array:
    """Its gradient is a product with ones, because XLA's own sums down a column are slow."""
    return jnp.broadcast_to(vector, (rows, len(vector)))


@spread_by_product.defjvp
def spread_tangent(rows: int, primals: tuple[Array], tangents: tuple[Array]) -> Any:
    # With a row of zeros, or XLA would turn the product back into a sum.
    ones = keep(jnp.ones((2, rows), tangents[0].dtype))
    padded = jnp.pad(tangents[0][None], ((0, 1), (0, 0)))
    return spread_by_product(*primals, rows), jnp.einsum("km,kn->mn", ones, keep(padded))


def row_max(x: Array) -> Array:
    """Float32 [N, S] -> the largest of each row [N, 1], as a constant to the gradient."""
    x = jax.lax.stop_gradient(x)
    if INLINED.value == "nothing":
        return x.max(-1, keepdims=True)

    def ordered(bits: Array) -> Array:
        """Between a float's bits and an integer of the same rank, both ways."""
        return bits ^ (bits >> 31 & 0x7FFFFFFF)

    # XLA's own maximum minds NaN one number at a time; of integers it takes a vector at once.
    return ordered(ordered(x.view(jnp.int32)).max(-1, keepdims=True)).view(jnp.float32)


def most_logits() -> int:
    """How many logits the loss may hold at once."""
    return 2**24 if platform() == "cpu" else 2**28


def fused_kernel(q: Array) -> Literal["cudnn", "xla"] | None:
    """The fused attention that takes queries [B, H, T, K], if there is one here."""
    *_, length, head_size = q.shape
    if (
        platform() != "gpu"
        or q.dtype != jnp.bfloat16
        or length % 2
        or head_size % 8
        or head_size > 128
    ):
        return None
    device = jax.local_devices()[0]
    return (
        "cudnn"
        if "NVIDIA" in device.device_kind and float(device.compute_capability) >= 8
        else None
    )
