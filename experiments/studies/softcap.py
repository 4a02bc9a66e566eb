"""Soft-capped attention, as in Gemma 2: tanh keeps each score between -cap and cap."""

import jax
import jax.numpy as jnp

import jaxgpt


def softcap(q, k, v, mask, cap):
    scores = (q @ k.mT).astype(jnp.float32) / q.shape[-1] ** 0.5
    return jax.nn.softmax(cap * jnp.tanh(scores / cap), where=mask).astype(v.dtype) @ v


jaxgpt.register_attention("softcap", softcap, options={"cap": 50.0})
