"""Attention rules and rotary positions.

Queries are [B, H, T, K], keys and values [B, H, S, K]; a mask broadcasts to [B, H, T, S] and is
true where a query may look.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgpt.config import Model
from jaxgpt.model.registry import Registry

ROPE_BASE = 10_000.0

Rule = Callable[[Array, Array, Array, Array], Array]


def softmax_weights(q: Array, k: Array, mask: Array) -> Array:
    scores = jnp.einsum("bhtk,bhsk->bhts", q, k, preferred_element_type=jnp.float32)
    scores = jnp.where(mask, scores * q.shape[-1] ** -0.5, -1e30)
    exps = jnp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True)))
    return (exps * (1 / exps.sum(-1, keepdims=True))).astype(q.dtype)


def softmax_attention(q: Array, k: Array, v: Array, mask: Array) -> Array:
    return softmax_weights(q, k, mask) @ v


ATTENTIONS: Registry[Rule] = Registry("model.attention", softmax=softmax_attention)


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
