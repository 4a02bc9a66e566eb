"""minGRU, a gated linear recurrence, in place of attention: h = (1 - z) h + z value."""

import jax

import jaxgpt


def specs(model):
    square = jaxgpt.linear_spec(model, model.width, model.width)
    last = jaxgpt.linear_spec(model, model.width, model.width, last=True)
    return jaxgpt.block_spec(model, {"z": square, "value": square, "project": last})


def min_gru(p, x, view, model, cache):
    z, value = jax.nn.sigmoid(jaxgpt.linear(p["z"], x)), jaxgpt.linear(p["value"], x)
    steps = (1 - z) * (view.positions > 0)[..., None], z * value  # A document starts from h = 0.
    _, h = jax.lax.associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), steps, axis=1)
    return jaxgpt.linear(p["project"], h), {}


def block(p, x, view, model):
    return jaxgpt.transformer_block(p, x, view, model, mixer=min_gru)


jaxgpt.register_block("recurrence", specs, block)
