"""Faster ways to run attention over whole rows. They wrap the model's rule, whoever wrote it."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgpt.accel import machine
from jaxgpt.accel.cudnn import dot_product_attention
from jaxgpt.accel.programs import Program, Tuning

LONG_ROW = 256
TPU_BLOCK = 128

Attention = Callable[..., Array]
Kernel = Callable[..., Array]
"""Softmax attention of q, k, v [B, H, T, K], under a mask [B, 1, T, T] or else a causal one."""


def whole_rows(
    packed: bool, apply: Attention, q: Array, k: Array, v: Array, mask: Array, **options: Any
) -> Array:
    """Rows may be `packed` with documents."""
    rule, dropout = functools.partial(apply, **options), "drop" in options
    ordinary = v.shape == q.shape and options.keys() <= {"drop"}
    kernel = fused_kernel(q, packed, dropout) if ordinary else None
    if kernel and is_softmax(apply, q.shape[1:], dropout):
        return kernel(q, k, v, mask if packed else None, **options)
    if q.shape[2] < LONG_ROW or dropout:
        return rule(q, k, v, mask)
    # A quarter faster: each block of queries skips the keys after it.
    size, mixed = -(-q.shape[2] // 4), []
    for first in range(0, q.shape[2], size):
        now, past = slice(first, first + size), slice(k.shape[2] - q.shape[2] + first + size)
        mixed.append(rule(q[:, :, now], k[:, :, past], v[:, :, past], mask[:, :, now, past]))
    return jnp.concatenate(mixed, axis=2)


def is_softmax(rule: Attention, shape: tuple[int, ...], dropout: bool = False) -> bool:
    """Whether a kernel may stand in for `rule`: judged by its values, since it may be edited."""
    _, length, _ = shape
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, *shape), np.float32)
    q *= np.resize([0.3, 3, 30], length)[:, None]  # Scores that would meet any cap.
    options = {"drop": every_third} if dropout else {}

    def agrees(q: Array, k: Array, v: Array) -> Array:
        own = rule(q, k, v, jnp.tri(length, dtype=bool)[None, None], **options)
        plain = cudnn(q, k, v, None, options.get("drop"), attend=jax.nn.dot_product_attention)
        return jnp.allclose(own, plain, atol=1e-3)

    with jax.core.eval_context(), jax.default_matmul_precision("float32"):
        return bool(Program(agrees)(q, k, v))


def every_third(weights: Array) -> Array:
    """A dropout without chance, for checks."""
    return jnp.where(jnp.arange(weights.size).reshape(weights.shape) % 3, 1.5 * weights, 0)


def fused_kernel(q: Array, packed: bool, dropout: bool = False) -> Kernel | None:
    """The one that takes queries [B, H, T, K], if there is one here."""
    *_, length, size = q.shape
    if q.dtype != jnp.bfloat16:
        return None
    if machine.platform() == "tpu":
        return None if length % TPU_BLOCK or dropout else splash
    fits = has_cudnn() and not length % 2 and not size % 8
    return cudnn if fits and compiles(q.shape, packed, dropout) else None


def has_cudnn() -> bool:
    device = jax.local_devices()[0]
    return "NVIDIA" in device.device_kind and float(device.compute_capability) >= 8


@functools.cache
def compiles(shape: tuple[int, ...], packed: bool, dropout: bool) -> bool:
    """cuDNN refuses some cases, depending on its version, on the card's and on JAX's."""

    def gradient(qkv: list[Array], mask: Array | None) -> list[Array]:
        layer = functools.partial(cudnn, mask=mask, drop=every_third if dropout else None)
        # Two layers, since XLA treats a repeated call differently.
        return jax.grad(lambda qkv: layer(layer(*qkv), *qkv[1:]).sum())(qkv)

    B, _, T, _ = shape
    mask = jax.ShapeDtypeStruct((B, 1, T, T), bool) if packed else None
    try:
        with jax.core.eval_context():
            qkv = [jax.ShapeDtypeStruct(shape, jnp.bfloat16)] * 3
            Program(gradient, Tuning()).lower(qkv, mask).compile()
    except Exception as error:  # XLA and JAX refuse with errors of many kinds.
        cause = str(error).partition("\n")[0]
        logging.getLogger("jaxgpt").info("Training without fused attention (%s).", cause)
        return False
    return True


def cudnn(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    drop: Callable[[Array], Array] | None = None,
    attend: Attention = dot_product_attention,
) -> Array:
    """NVIDIA's kernel. JAX's own `attend` computes the same without it."""
    length, scale = q.shape[2], jnp.float32(1)
    if drop:
        # cuDNN's own dropout takes no key, so a resumed run would differ. Instead, a dropped
        # weight goes to a second copy of its key, whose value is zero.
        factors = drop(jnp.ones((*q.shape[:3], length)))
        seen = jnp.tri(length, dtype=bool)[None, None] if mask is None else mask
        mask = jnp.concatenate([seen & (factors > 0), seen & (factors == 0)], -1)
        k, v = jnp.concatenate([k, k], 2), jnp.concatenate([v, jnp.zeros_like(v)], 2)
        scale = factors.max(-1, keepdims=True)
    if mask is not None:
        # Under vmap, JAX takes a mask only if each member and each head has its own, as in `q`.
        mask &= ~jnp.isnan(q[..., :1])
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    mixed = attend(q, k, v, mask=mask, is_causal=not drop)
    return (scale * mixed.swapaxes(1, 2)).astype(v.dtype)


def splash(q: Array, k: Array, v: Array, mask: Array | None, interpret: bool = False) -> Array:
    """JAX's own Pallas kernel for a TPU."""
    from jax.experimental.pallas.ops.tpu import splash_attention as ops

    _, H, T, K = q.shape
    block = next(size for size in (512, 256, TPU_BLOCK) if not T % size)
    blocks = ops.BlockSizes(
        block, block, block_q_dkv=block, block_kv_dkv=block, use_fused_bwd_kernel=True
    )
    causal = ops.MultiHeadMask([ops.CausalMask((T, T))] * H)
    with jax.ensure_compile_time_eval():
        kernel = ops.make_splash_mha_single_device(causal, block_sizes=blocks, interpret=interpret)
    # The first token that each one sees tells its document.
    segments = None if mask is None else ops.SegmentIds(*[mask[:, 0].argmax(-1)] * 2)
    return jax.vmap(kernel)(q * K**-0.5, k, v, segments)
