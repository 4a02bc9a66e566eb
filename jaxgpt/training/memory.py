"""How much memory training needs, and how much there is."""

import contextlib
from pathlib import Path

import jax
import psutil

from jaxgpt.config import Config
from jaxgpt.errors import UserError
from jaxgpt.model.backends import most_logits, platform
from jaxgpt.model.init import count_parameters

CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def needed_bytes(config: Config, rows: int, width: int, devices: int = 1) -> int:
    """A rough figure for one run on one device, with passes of [rows, width]."""
    model, train = config.model, config.train
    # A working copy and its gradient; then the parameters, two moments and perhaps the best model.
    held = (3 + (train.keep == "best")) / (devices if train.sharding == "full" else 1)
    weights = 4 * count_parameters(model) * (2 + held)
    fused = platform() == "gpu" and train.dtype == "bfloat16" and not model.dropout
    block = (8 + 2 * model.mlp_ratio) * model.width + (0 if fused else model.heads * width)
    kept = block + model.layers * model.width if train.remat else model.layers * block
    activations = rows * width * kept * (4 if train.dtype == "float32" else 2)
    logits = 8 * min(rows * width * model.vocab_size, most_logits())
    batches = 100 * train.batch * width  # Several steps' ids, and the indices that lay them out.
    return int(weights + activations + logits + batches)


def available_bytes() -> int:
    """The memory of one accelerator, or what this process may take of the machine's."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"]
    limits = [psutil.virtual_memory().total]
    for path in CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    if psutil.LINUX:
        process = psutil.Process()
        if (cap := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
            limits.append(cap - process.memory_info().vms)
    return min(limits)


def check_fits(needed: int) -> None:
    if needed > (available := available_bytes()):
        raise UserError(
            f"training needs about {needed / 1e9:,.1f} GB of memory and {available / 1e9:,.1f} GB "
            "is available; raise train.accumulate, set train.remat, or lower train.batch, "
            "model.width, model.layers or model.context"
        )
