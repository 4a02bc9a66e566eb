"""Compiler options for the top-level programs. Nothing here is global, and XLA_FLAGS win."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxgpt.config import Model
from jaxgpt.model import backends
from jaxgpt.model.attention import ATTENTIONS
from jaxgpt.model.backends import Inlined
from jaxgpt.model.init import count_parameters
from jaxgpt.model.layers import ACTIVATIONS, MLPS, NORMS
from jaxgpt.model.registry import Registry

ON_GPU: dict[str, Any] = {
    # Atomics and autotuning would make a run differ from its own repeat.
    "xla_gpu_exclude_nondeterministic_ops": True,
}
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
# XLA writes a product out if one side is at most NARROW and the others at most SHORT.
NARROW, SHORT = 32, 128
# Beyond this, a tiny model's pass gains more from a second core.
FEW_TOKENS = 1024
# A larger model needs sums that are pairwise, for precision, and shared between cores.
MOST_INLINED = 2**23


@functools.lru_cache
def is_large(model: Model) -> bool:
    return count_parameters(model) > MOST_INLINED


def is_tiny(model: Model) -> bool:
    """A plugin rules that out, since its products may not go through `backends.padded_matmul`."""
    tables: list[Registry] = [NORMS, ACTIVATIONS, MLPS, ATTENTIONS]
    built_in = all(getattr(model, t.key.removeprefix("model.")) in t.built_in for t in tables)
    sides = (model.vocab_size, model.context, model.mlp_ratio * model.width)
    return built_in and model.width <= NARROW and max(sides) <= SHORT


class Tuning(NamedTuple):
    """How a program is compiled for a CPU."""

    inlined: Inlined = "nothing"
    serial: bool = False
    """Whether each kernel stays on one core."""

    @classmethod
    def of(cls, model: Model, tokens: int, busy: bool = False, plain: bool = True) -> "Tuning":
        """For passes of `tokens` on each device, with the other cores `busy` or free to help.

        `plain` promises that the program has no matrix products beyond the model's.
        """
        if backends.platform() != "cpu":
            return cls()
        if is_large(model):
            return cls("nothing", busy)
        if plain and is_tiny(model) and (busy or tokens <= FEW_TOKENS):
            return cls("products", True)
        return cls("sums", busy)

    def options(self) -> dict[str, Any]:
        options = (ON_CPU if backends.platform() == "cpu" else ON_GPU) | INLINING[self.inlined]
        unwanted = {
            # Handing half a kernel to a core that is busy costs a twentieth of a step.
            "cpu-parallel-task-assigner": self.serial,
            # It would cut each sum into several kernels.
            "tree_reduction_rewriter": self.inlined != "nothing",
            # On jax 0.10 it can give a product a layout at which the compiler aborts.
            "simplification after layout assignment": self.inlined != "nothing",
        }
        if passes := ",".join(name for name, off in unwanted.items() if off):
            options["xla_disable_hlo_passes"] = passes
        own = os.environ.get("XLA_FLAGS", "")
        return {name: value for name, value in options.items() if name not in own}


def program(**arguments: Any) -> Callable[[Callable[..., Any]], Callable[[Tuning], Any]]:
    """Like `jax.jit`, but the result is first given a tuning: `function(tuning)(...)`."""

    def decorate(function: Callable[..., Any]) -> Callable[[Tuning], Any]:
        @functools.cache
        def tuned(tuning: Tuning) -> Any:
            @functools.wraps(function)
            def traced(*args: Any, **kwargs: Any) -> Any:
                with backends.INLINED(tuning.inlined):
                    return function(*args, **kwargs)

            return jax.jit(traced, compiler_options=tuning.options(), **arguments)

        return tuned

    return decorate
