"""The loss, the optimizers and the step, in plain JAX and optax."""
