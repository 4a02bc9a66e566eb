"""A CPU's cores as devices of their own.

Cores that share each kernel of a small model spend their time waiting for each other. Cores that
each take some rows through the whole pass meet only once a step.
"""

import math
import os

import jax

from jaxgpt.accel import machine
from jaxgpt.accel.machine import core_count

# Each device also sums the gradients and updates all the weights. These keep that worth its while.
MIN_TOKENS = 96
MIN_WORK = 2**23
# What a token costs beside its products, as a number of parameters.
TOKEN_WORK = 2**13
MAX_COPIED_PARAMETERS = 2**23
# XLA would end a process that is suspended for 40 seconds while its devices exchange gradients.
PATIENCE = (
    "--xla_cpu_collective_call_warn_stuck_timeout_seconds=-1 "
    "--xla_cpu_collective_call_terminate_timeout_seconds=-1"
)

_divided = False


def divide_cpu() -> bool:
    """Give JAX a CPU device for each core, for `train` and `evaluate` to use where that is faster.

    This sets global JAX options, unless the user has chosen a number of CPU devices or has
    connected several processes. It gives False if JAX has already started.
    """
    global _divided
    flags = os.environ.get("XLA_FLAGS", "")
    chosen = jax.config.values["jax_num_cpu_devices"] >= 0 or "host_platform_device_count" in flags
    if chosen or jax.distributed.is_initialized():
        return True
    try:
        jax.config.update("jax_num_cpu_devices", core_count())
    except RuntimeError:
        return False
    os.environ["XLA_FLAGS"] = f"{PATIENCE} {flags}".strip()
    _divided = True
    return True


def undivide_cpu() -> None:
    """Undo that, before JAX starts."""
    global _divided
    if _divided:
        jax.config.update("jax_num_cpu_devices", -1)
        _divided = False


def divided() -> bool:
    """Whether the devices come from `divide_cpu`. Those that a user asks for are all used."""
    return _divided and machine.platform() == "cpu"


def worthwhile(parameters: int, rows: int, tokens: float) -> int:
    """How many cores should share a pass of so many `rows` and `tokens`."""
    limits = (tokens / MIN_TOKENS, tokens * (parameters + TOKEN_WORK) / MIN_WORK)
    most = max(1, int(min(core_count(), MAX_COPIED_PARAMETERS / parameters, *limits)))
    return math.ceil(rows / math.ceil(rows / most))  # No more than shorten the longest share.
