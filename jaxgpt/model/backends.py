"""Where a backend wants the same mathematics written another way."""

import functools
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array

Function = TypeVar("Function", bound=Callable[..., Any])

MOST_ONE_HOT = 1024


def platform() -> str:
    return jax.default_backend()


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
    old_cpu = platform() == "cpu" and jax.__version_info__ < (0, 11)
    return upright_matmul(a, b) if old_cpu else a @ b


@jax.custom_jvp
def upright_matmul(a: Array, b: Array) -> Array:
    return a @ b


@upright_matmul.defjvp
def upright_tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    """The usual tangent, written so that the gradient of `b` transposes its smaller factor first.

    On jax 0.10 a product whose left factor is transposed misses the CPU's fast kernels, which
    costs a sweep a third of its time. The barriers keep XLA from folding the transposes back in.
    """
    (a, b), (da, db) = primals, tangents
    keep = jax.lax.optimization_barrier
    if b.shape[-2] <= b.shape[-1]:
        through_b = jnp.einsum("...km,...kn->...mn", keep(a.mT), keep(db))
    else:
        swapped = jnp.einsum("...nk,...mk->...nm", keep(db.mT), a)
        through_b = keep(swapped).mT
    return a @ b, da @ b + through_b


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
