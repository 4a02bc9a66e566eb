"""Calling cuDNN's attention in a program that must repeat exactly.

XLA builds the kernel once for equal calls, and writes `force_deterministic` into the first alone.
It then finds no kernel for the second layer's gradient, and fails. So our calls carry that setting
from the start. JAX has no argument for it, and a seed, unused without dropout, marks them as ours.
"""

import functools
import json
from typing import Any

from jax import Array

from jaxgpt.accel.programs import repeats_exactly

MARK = 0x6A617867


@functools.cache
def library() -> Any:
    from jax._src.cudnn import fused_attention_stablehlo as module

    plain = module.create_dot_product_attention_backend_config

    def marked(*args: Any, **options: Any) -> str:
        config = json.loads(plain(*args, **options))
        if options["is_bwd"] and (call := config["cudnn_fmha_backend_config"])["seed"] == MARK:
            call["force_deterministic"] = True
        return json.dumps(config)

    module.create_dot_product_attention_backend_config = marked
    return module


def dot_product_attention(
    q: Array, k: Array, v: Array, mask: Array | None, is_causal: bool
) -> Array:
    """As the function of that name in `jax.nn`."""
    module = library()
    kind = module.MaskType.CAUSAL if is_causal else module.MaskType.NO_MASK
    seed = MARK if repeats_exactly() else 0
    return module.dot_product_attention(
        q, k, v, mask=mask, scale=q.shape[-1] ** -0.5, mask_type=kind, seed=seed
    )
