"""Reading what format 1 stored. Nothing here imports JAX."""

import contextlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxgpt.config import Config, Settings, override
from jaxgpt.errors import UserError
from jaxgpt.storage.arrays import read_arrays

# It read every file as plain text, in which no line was special.
FORMAT_1_READING = {"data.format": "text", "data.separator": ""}


def format_1_settings(config: Config) -> dict[str, Any]:
    """What format 1 did, where it had no setting and today's default differs."""
    return {
        **FORMAT_1_READING,
        "data.split": "end" if config.data.mode == "stream" else "content",
        "optim.nesterov": config.optim.name == "muon",
    }


def stored_config(settings: Settings) -> Config:
    """A stored config lists every setting of its format, so one that is absent dates it."""
    config = override(Config(), settings)
    return override(
        config, {k: v for k, v in format_1_settings(config).items() if k not in settings}
    )


def began_in_format_1(manifest: Mapping[str, Any]) -> bool:
    return manifest.get("began_in_format", manifest["format"]) == 1


def checkpointed_curves(cohort: Path) -> dict[str, NDArray]:
    """Format 1 kept an unfinished cohort's curves in its checkpoints."""
    for path in sorted(cohort.glob("checkpoints/[0-9]*/arrays.npz"), reverse=True):
        with contextlib.suppress(UserError):
            found = read_arrays(path, lambda name: name.startswith("curves."))
            return {name.removeprefix("curves."): array for name, array in found.items()}
    return {}


def named_moments(arrays: dict[str, NDArray], expected: dict[str, Any]) -> dict[str, NDArray]:
    """Format 1 numbered the optimizer's arrays, and held a small model's moments as vectors."""
    count = sum(name.startswith("optimizer.") for name in arrays)
    if "optimizer.0" not in arrays:
        return arrays
    old = [arrays.pop(f"optimizer.{index}") for index in range(count)]
    wanted = {name: x for name, x in expected.items() if name.startswith("optimizer.")}
    # Format 1 did not store the clipping state, and no step reads it.
    if (norm := wanted.pop("optimizer.clip", None)) is not None:
        arrays["optimizer.clip"] = np.zeros(norm.shape, norm.dtype)
    if len(old) != len(wanted):
        members = math.prod(expected["params.token"].shape[:-2])
        joined = np.hstack([x.reshape(members, -1).astype(float) for x in old])
        ends = np.cumsum([x.size // members for x in wanted.values()])
        if ends[-1] != joined.shape[1]:
            return arrays
        parts = zip(np.hsplit(joined, ends[:-1]), wanted.values(), strict=True)
        old = [part.reshape(x.shape).astype(x.dtype) for part, x in parts]
    return arrays | dict(zip(wanted, old, strict=True))
