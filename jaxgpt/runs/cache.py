"""JAX's persistent compilation cache."""

import os

import jax
import platformdirs


def enable_cache() -> None:
    """Keep compiled programs between processes, in the user's cache folder.

    This sets global JAX options, except those that the user has set.
    """
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = platformdirs.user_cache_path("jaxgpt") / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(folder))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
