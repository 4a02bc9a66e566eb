"""Who may look at whom, attention rules, and rotary positions.

Queries are [B, H, T, K], keys and values [B, H, S, K]; a mask broadcasts to [B, H, T, S] and is
true where a query may look.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgpt.config import Model
from jaxgpt.model import backends
from jaxgpt.model.registry import Registry

ROPE_BASE = 10_000.0
LONG_ROW = 256

Rule = Callable[[Array, Array, Array, Array], Array]


class View(NamedTuple):
    """Where each token stands ([B or 1, T]) and what it may look at ([B or 1, 1, T, S])."""

    positions: Array
    mask: Array
    segments: Array | None = None


def causal_view(length: int, segments: Array | None = None) -> View:
    """Each token sees itself and what comes before it in its own document."""
    mask = jnp.tri(length, dtype=bool)[None]
    if segments is None:
        return View(jnp.arange(length)[None], mask[:, None])
    mask &= segments[:, :, None] == segments[:, None, :]
    return View(mask.sum(-1) - 1, mask[:, None], segments)


def exponentials(q: Array, k: Array, mask: Array) -> tuple[Array, Array]:
    """Softmax before its division: [B, H, T, S], and what to multiply that by, [B, H, T, 1]."""
    scores = backends.matmul(q, k.mT).astype(jnp.float32) * q.shape[-1] ** -0.5
    # As a matrix: XLA's CPU reductions are several times slower across axes of length 1.
    rows = jnp.where(mask, scores, -1e30).reshape(-1, scores.shape[-1])
    exps = jnp.exp(rows - backends.row_max(rows))
    return exps.reshape(scores.shape), 1 / exps.sum(-1).reshape(*scores.shape[:-1], 1)


def softmax_weights(q: Array, k: Array, mask: Array) -> Array:
    return jnp.multiply(*exponentials(q, k, mask)).astype(q.dtype)


def softmax_attention(q: Array, k: Array, v: Array, mask: Array) -> Array:
    return backends.matmul(softmax_weights(q, k, mask), v)


def causal_blocks(q: Array, k: Array, v: Array, mask: Array) -> Array:
    """The same for long rows, a quarter faster: each block of queries skips the keys after it."""
    size, mixed = -(-q.shape[2] // 4), []
    for first in range(0, q.shape[2], size):
        now, past = slice(first, first + size), slice(first + size)
        exps, scale = exponentials(q[:, :, now], k[:, :, past], mask[:, :, now, past])
        mixed.append(backends.matmul(exps.astype(v.dtype), v[:, :, past]) * scale)
    return jnp.concatenate(mixed, axis=2).astype(v.dtype)


ATTENTIONS: Registry[Rule] = Registry("model.attention", softmax=softmax_attention)


def attend(q: Array, k: Array, v: Array, view: View, model: Model) -> Array:
    """[B, H, T, K], by the model's rule; in one fused kernel where there is one."""
    if model.attention != "softmax" or q.shape != k.shape:
        return ATTENTIONS[model.attention](q, k, v, view.mask)
    if not (kernel := backends.fused_kernel(q)):
        return (causal_blocks if q.shape[2] >= LONG_ROW else softmax_attention)(q, k, v, view.mask)
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    mask = None if view.segments is None else view.mask
    mixed = jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True, implementation=kernel)
    return mixed.swapaxes(1, 2)


@backends.true_float32
def attention_weights(q: Array, k: Array, mask: Array, model: Model) -> Array:
    """[B, H, T, S]: how much of each value a query takes."""
    if model.attention == "softmax":
        return softmax_weights(q, k, mask)
    # A rule that mixes values gives away its weights when the values are the identity.
    identity = jnp.eye(k.shape[2], dtype=k.dtype)
    values = jnp.broadcast_to(identity, (*k.shape[:2], *identity.shape))
    return ATTENTIONS[model.attention](q, k, values, mask)


def rotate(x: Array, positions: Array, model: Model) -> Array:
    """RoPE: turn each pair (i, i + K/2) of [B, H, T, K] by an angle that grows with position."""
    half = model.head_size // 2
    angles = np.outer(np.arange(model.context), ROPE_BASE ** (-np.arange(half) / half))
    # Tables, because XLA would recompute a sine for every element that it is fused with.
    cos, sin = (jnp.asarray(f(angles), x.dtype)[positions][:, None] for f in (np.cos, np.sin))
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)
