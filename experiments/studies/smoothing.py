"""Label smoothing: a share of each target is spread evenly over the vocabulary."""

import jax

import jaxgpt


def smoothed(logits, targets, smoothing):
    uniform = -jax.nn.log_softmax(logits).mean(-1)
    return (1 - smoothing) * jaxgpt.cross_entropy(logits, targets) + smoothing * uniform


jaxgpt.register_loss("smoothing", smoothed, options={"smoothing": 0.1})
