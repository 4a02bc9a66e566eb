"""AdEMAMix: Adam, with `alpha` times a second and slower momentum added to its first."""

import optax

import jaxgpt


def ademamix(optim, alpha, b3):
    return optax.contrib.ademamix(optim.lr, optim.b1, optim.b2, b3, alpha, optim.eps)


# The usual b3 of 0.9999 remembers more steps than these runs take.
jaxgpt.register_optimizer("ademamix", ademamix, options={"alpha": 5.0, "b3": 0.999})
