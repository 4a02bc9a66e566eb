"""Compiling the top-level programs. Nothing here is global, and XLA_FLAGS win."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, cast

import jax

from jaxgpt.accel import machine
from jaxgpt.accel.accelerator_rules import ACCELERATOR_RULES
from jaxgpt.accel.cores import TOKEN_WORK
from jaxgpt.accel.cpu_rules import Inlined, cpu_rules
from jaxgpt.accel.rewrite import Rule, rewritten
from jaxgpt.config import Model
from jaxgpt.model.gpt import layer

ON_GPU: dict[str, Any] = {
    # Atomics and autotuning would make a run differ from its own repeat.
    "xla_gpu_exclude_nondeterministic_ops": True,
    "xla_gpu_enable_triton_gemm": False,
}
# Loops go into CUDA graphs too, so that the host waits once for a stretch and not at each step.
GRAPHED: dict[str, Any] = {
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE"
    ),
    "xla_gpu_graph_min_graph_size": 1,  # A whole loop counts as one.
}
# Parameters times tokens. A larger pass takes milliseconds, and the host's wait is lost in them.
MAX_GRAPHED = 2**36
ON_CPU: dict[str, Any] = {
    # XLA defaults to 256 bits even with AVX-512, which costs a tenth of a makemore step.
    "xla_cpu_prefer_vector_width": 512,
    # Level 3 takes longer to compile, and its code is no faster.
    "xla_backend_optimization_level": 2,
}
INLINING: dict[Inlined, dict[str, Any]] = {
    "nothing": {},
    # XLA fuses its own sums with their neighbours, which saves 5 to 10% of a step.
    "sums": {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"},
    # A call into a library takes longer than a tiny product. Without YNNPACK and Eigen's threads
    # XLA writes the products out too, which halves a microgpt step.
    "products": {
        "xla_cpu_experimental_ynn_fusion_type": "",
        "xla_cpu_multi_thread_eigen": False,
        # In this order few kernels are ready at once, so XLA passes none to another core.
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    },
}
# Unoptimised code takes seven times as long to run, and a half to a fifth as long to compile.
BRIEF: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    BRIEF["xla_cpu_use_fusion_emitters"] = False
# Parameters times tokens that optimised code gets through in about 10 ms, and in about 300 ms.
BRIEF_WORK, SHORT_WORK = 2**28, 2**33
# XLA writes a product out if one side is at most NARROW and the others at most SHORT.
NARROW, SHORT = 32, 128
# Beyond this, a tiny model's pass gains more from a second core.
FEW_TOKENS = 1024
# A larger model needs sums that are pairwise, for precision, and shared between cores.
MAX_INLINED = 2**23
# Each holds hundreds of memory maps, and a process that has 65,530 of those is killed.
MAX_PROGRAMS = 32

Length = Literal["brief", "short", "long"]
"""How much a program has to do, which decides how much compiling is worth while."""


def length_of(parameters: int, tokens: float) -> Length:
    """For all the `tokens` that a program is to see. The clock must play no part in this."""
    work = tokens * (parameters + TOKEN_WORK)
    if machine.platform() != "cpu" or work > SHORT_WORK:
        return "long"
    return "short" if work > BRIEF_WORK else "brief"


def repeats_exactly() -> bool:
    """Whether GPU programs are still compiled as ON_GPU asks."""
    return "xla_gpu_exclude_nondeterministic_ops=false" not in os.environ.get("XLA_FLAGS", "")


class Tuning(NamedTuple):
    """How a program is compiled."""

    inlined: Inlined = "nothing"
    serial: bool = False
    """Whether each kernel stays on one core."""
    precision: str | None = None
    """Of float32 products, if it need not be full."""
    graphed: bool = False
    """Whether a GPU runs loops without the host."""
    brief: bool = False
    """Whether the program has too little to do to be worth optimising."""

    @classmethod
    def of(cls, model: Model, parameters: int, tokens: int, busy: bool = False) -> "Tuning":
        """For passes of `tokens` on each device, with the other cores `busy` or free to help."""
        if machine.platform() != "cpu":
            return cls(graphed=machine.platform() == "gpu" and parameters * tokens <= MAX_GRAPHED)
        if parameters > MAX_INLINED:
            return cls("nothing", busy)
        sides = (model.vocab_size, model.context, model.mlp_ratio * model.width)
        if model.width <= NARROW and max(sides) <= SHORT and (busy or tokens <= FEW_TOKENS):
            return cls("products", True)
        return cls("sums", busy)

    def for_dtype(self, dtype: str) -> "Tuning":
        """What stays float32 in a bfloat16 step, such as Muon, may use the matrix units too."""
        rounded = dtype == "bfloat16" and machine.platform() != "cpu"
        return self._replace(precision="tensorfloat32") if rounded else self

    def for_length(self, length: Length) -> "Tuning":
        """Only long work repays writing products out, which is a third of the compiling."""
        library = self.inlined == "products" and length != "long"
        return self._replace(inlined="sums" if library else self.inlined, brief=length == "brief")

    def rules(self) -> dict[str, Rule]:
        return cpu_rules(self.inlined) if machine.platform() == "cpu" else ACCELERATOR_RULES

    def options(self) -> dict[str, Any]:
        options = {"cpu": ON_CPU, "gpu": ON_GPU}.get(machine.platform(), {})
        options = options | INLINING[self.inlined] | (GRAPHED if self.graphed else {})
        options |= BRIEF if self.brief else {}
        unwanted = {
            # Handing half a kernel to a core that is busy costs a twentieth of a step.
            "cpu-parallel-task-assigner": self.serial,
            # It would cut each sum into several kernels.
            "tree_reduction_rewriter": self.inlined != "nothing",
            # On jax 0.10 it can give a product a layout at which the compiler aborts.
            "simplification after layout assignment": self.inlined != "nothing",
            # On jax 0.10 it removes the rules' barriers before XLA decides what to fuse.
            "cse_barrier_expander": machine.platform() == "cpu",
            # Its kernels have one output each, so a norm's gradient would write float32 copies.
            "triton-softmax-rewriter": machine.platform() == "gpu",
        }
        if passes := ",".join(name for name, off in unwanted.items() if off):
            options["xla_disable_hlo_passes"] = passes
        own = os.environ.get("XLA_FLAGS", "")
        return {name: value for name, value in options.items() if name not in own}


class Program(NamedTuple):
    """Like `jax.jit(function)`, but rewritten and compiled as `tuning` says; or plainly, without.

    Keyword arguments are static. Only the programs that were used last stay in memory.
    """

    function: Callable[..., Any]
    tuning: Tuning | None = None
    donated: tuple[int, ...] = ()

    def jitted(self, *args: Any, **static: Any) -> Any:
        leaves, tree = jax.tree.flatten(args)
        shapes = tuple(getattr(leaf, "shape", ()) for leaf in leaves)
        with ONE_AT_A_TIME:
            return _jitted(self, tuple(static.items()), (tree, shapes))

    def __call__(self, *args: Any, **static: Any) -> Any:
        return self.jitted(*args, **static)(*args)

    def lower(self, *args: Any, **static: Any) -> jax.stages.Lowered:
        return self.jitted(*args, **static).lower(*args)


ONE_AT_A_TIME = threading.Lock()


@functools.lru_cache(MAX_PROGRAMS)
def _jitted(program: Program, static: tuple[tuple[str, Any], ...], signature: Any) -> Any:
    """JAX keeps a compiled program for as long as its function lives, so each gets its own."""
    if (made := _jitted.cache_info().misses) % MAX_PROGRAMS == 0:
        cast(Any, layer).clear_cache()  # Its traces take a megabyte for each structure.
    if made > MAX_PROGRAMS // 4:
        machine.release_free_memory()
    tuning = program.tuning

    def function(*args: Any) -> Any:
        precision = jax.config.values["jax_default_matmul_precision"]
        with jax.default_matmul_precision(precision or (tuning and tuning.precision)):
            return program.function(*args, **dict(static))

    function.__name__ = program.function.__name__
    return jax.jit(
        rewritten(function, tuning.rules()) if tuning else function,
        donate_argnums=program.donated,
        compiler_options=tuning.options() if tuning else None,
    )
