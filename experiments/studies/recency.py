"""A plugin: attention that prefers recent tokens, each head to its own degree, as in ALiBi."""

import jax
import jax.numpy as jnp

import jaxgpt


def recency(q, k, v, mask):
    # The mask gives distances that are right for packed documents and cached decoding too.
    distance = mask.sum(-1, keepdims=True) - jnp.cumsum(mask, -1)
    slopes = 2.0 ** -jnp.arange(q.shape[1]).reshape(1, -1, 1, 1)
    scores = q @ k.mT / q.shape[-1] ** 0.5 - slopes * distance
    return jax.nn.softmax(scores, where=mask).astype(v.dtype) @ v


jaxgpt.register_attention("recency", recency)
