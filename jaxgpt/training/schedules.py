"""The learning rate at each step. optax's schedules cannot take a traced length."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxgpt.config import Optim

# From the progress after the warm-up, 0 to 1, to the share of the decay still to come.
SCHEDULES: dict[str, Callable[[Array, Optim], Array]] = {
    "constant": lambda progress, optim: jnp.ones_like(progress),
    "linear": lambda progress, optim: 1 - progress,
    "cosine": lambda progress, optim: (1 + jnp.cos(jnp.pi * progress)) / 2,
    "wsd": lambda progress, optim: jnp.minimum(1, (1 - progress) / optim.decay_share),
}


def learning_rate(optim: Optim, taken: Array, steps: Array) -> Array:
    """The rate of the step that follows `taken` others. It is never 0 within the schedule."""
    rise = jnp.minimum(1, (taken + 1) / jnp.maximum(optim.warmup, 1))
    progress = jnp.clip((taken - optim.warmup) / jnp.maximum(steps - optim.warmup, 1), 0, 1)
    left = SCHEDULES[optim.schedule](progress, optim)
    return optim.lr * rise * (left + optim.final_ratio * (1 - left))
