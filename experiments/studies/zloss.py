"""PaLM's z-loss, which keeps the softmax's normaliser Z near 1."""

import jax

import jaxgpt


def zloss(logits, targets, z):
    return jaxgpt.cross_entropy(logits, targets) + z * jax.nn.logsumexp(logits, -1) ** 2


jaxgpt.register_loss("zloss", zloss, options={"z": 1e-4})
