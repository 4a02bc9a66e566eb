"""Devices and compiler options. The mathematics lives elsewhere."""

import functools
from collections.abc import Callable
from typing import Any

import jax

COMPILER_OPTIONS = {
    # XLA defaults to 256 bits even with AVX-512, which costs a tenth of a makemore step.
    "xla_cpu_prefer_vector_width": 512,
}


def compile_with(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`jax.jit` for a top-level program. Options set per program change nothing global."""
    return functools.partial(jax.jit, compiler_options=COMPILER_OPTIONS, **options)
