"""How much memory training needs, and how much there is."""

import jax
import psutil

from jaxgpt.accel import machine
from jaxgpt.accel.kernels import max_logits
from jaxgpt.config import Config
from jaxgpt.errors import LESS_MEMORY, UserError
from jaxgpt.model.init import count_parameters

# A compiled program can need this many times `needed_bytes`, as dropout on long rows shows.
MAX_ERROR = 16
# Python, the libraries and the compiler, which on a CPU draw on the same memory.
RUNTIME_BYTES = 400_000_000


def needed_bytes(config: Config, rows: int, width: int, devices: int = 1) -> int:
    """A cheap, low figure for one run on one device, with passes of [rows, width]."""
    model, train = config.model, config.train
    # The parameters, a working copy, its gradient, two moments and perhaps the best model.
    copies = (5 + (train.keep == "best")) / (devices if train.sharding == "full" else 1)
    weights = 4 * count_parameters(model) * copies
    fused = machine.platform() != "cpu" and train.dtype == "bfloat16" and not model.dropout
    block = (8 + 2 * model.mlp_ratio) * model.width + (0 if fused else model.heads * width)
    kept = block + model.layers * model.width if train.remat else model.layers * block
    activations = rows * width * kept * (4 if train.dtype == "float32" else 2)
    logits = 8 * min(rows * width * model.vocab_size, max_logits())
    batches = 100 * train.batch * width  # Several steps' ids, and the indices that lay them out.
    return int(weights + activations + logits + batches)


def available_bytes() -> int:
    """The memory of one accelerator, or what this process may take of the machine's."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"]
    process = psutil.Process()
    if psutil.LINUX and (cap := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        return min(machine.memory_bytes(), cap - process.memory_info().vms)
    return machine.memory_bytes()


def may_not_fit(estimate: int) -> bool:
    """Whether it is worth compiling a program to ask for its `program_bytes`."""
    return MAX_ERROR * estimate > available_bytes()


def program_bytes(compiled: jax.stages.Compiled) -> int:
    """What a program takes on each device: its inputs, its outputs and its scratch space."""
    sizes = compiled.memory_analysis()
    if sizes is None:
        return 0
    own = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return own + sizes.temp_size_in_bytes


def check_fits(needed: int) -> None:
    if machine.platform() == "cpu":
        needed += RUNTIME_BYTES
    if needed > (available := available_bytes()):
        raise UserError(
            f"training needs about {needed / 1e9:,.1f} GB of memory and {available / 1e9:,.1f} GB "
            f"is available; {LESS_MEMORY}"
        )
