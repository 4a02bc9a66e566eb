"""Named arrays in safetensors files, and the checks that every format needs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxgpt.config import Model
from jaxgpt.errors import UserError, require


def read_tensors(path: Path) -> tuple[dict[str, NDArray], dict[str, str]]:
    """The arrays and the metadata."""
    library = require("safetensors", "models")
    try:
        with library.safe_open(path, "np") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except (OSError, TypeError, AttributeError, library.SafetensorError) as error:
        raise UserError(f"cannot read {path} as safetensors ({error}); check the file") from None


def write_tensors(path: Path, arrays: Mapping[str, Any], metadata: dict[str, str]) -> None:
    library = require("safetensors", "models")
    # The library writes an array's memory as it lies, which would undo a transpose.
    dense = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    path.touch()
    mode = path.stat().st_mode
    try:
        require("safetensors.numpy", "models").save_file(dense, path, metadata)
    except library.SafetensorError as error:  # How it reports a full disk.
        raise OSError(str(error)) from None
    path.chmod(mode)  # It makes files that only their owner can read.


def checked(arrays: Mapping[str, Any], name: str, shape: tuple[int, ...]) -> NDArray:
    """One array as float32, if it is there, finite and of this shape."""
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(arrays[name], np.float32)
    except KeyError:
        problem = "is missing"
    except (TypeError, ValueError, OverflowError):
        problem = "is not an array of numbers"
    else:
        if array.shape == shape and np.isfinite(array).all():
            return array
        problem = "is not finite" if array.shape == shape else f"is {array.shape}, not {shape}"
    raise UserError(f"the model's array {name!r} {problem}; get or export a whole copy")


def check_expressible(model: Model, allowed: Mapping[str, Any], target: str) -> None:
    """Refuse a model unless each key in `allowed` has one of the values listed there."""
    wrong = [
        f"model.{key} is {getattr(model, key)} and must be {' or '.join(map(str, values))}".lower()
        for key, values in allowed.items()
        if getattr(model, key) not in values
    ]
    if wrong:
        raise UserError(
            f"{target} cannot express this model ({'; '.join(wrong)}); use --format safetensors"
        )
