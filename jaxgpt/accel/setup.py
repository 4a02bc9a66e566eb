"""The global JAX options that the command line sets, for a script or a notebook."""

import logging

from jaxgpt.accel.cache import enable_cache
from jaxgpt.accel.cores import divide_cpu


def setup() -> None:
    """Keep compiled programs, and train on a device for each CPU core. Call it before all else.

    This sets global JAX options, except those that the user has set.
    """
    enable_cache()
    if not divide_cpu():
        logging.getLogger("jaxgpt").warning(
            "JAX has already started, so a CPU trains more slowly; call jaxgpt.setup() first."
        )
