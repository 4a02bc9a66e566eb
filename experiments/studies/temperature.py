"""A learned temperature for each head, which divides its attention scores. It starts at 1."""

import functools

import jax.numpy as jnp

import jaxgpt


def specs(model):
    return jaxgpt.block_spec(model) | {"log_temperature": jaxgpt.Spec((model.heads,), "bias")}


def block(p, x, view, model, cache):
    temperature = jnp.exp(p["log_temperature"])
    attention = functools.partial(jaxgpt.self_attention, scale=1 / temperature[:, None, None])
    y, extras = jaxgpt.transformer_block(p, x, view, model, cache, mixer=attention)
    return y, extras, {"temperature": temperature.mean()}


jaxgpt.register_block("temperature", specs, block)
