import jax.numpy as jnp

import jaxgpt

jaxgpt.register_activation("wave", lambda x: jnp.sin(2 * x))
