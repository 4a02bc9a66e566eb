"""Named arrays in safetensors files, and the checks that every format needs."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxgpt.config import Model, flatten
from jaxgpt.errors import UserError, require

# These change nothing that trained weights compute, in a format without RoPE and muP.
WITHOUT_EFFECT = ("dropout", "init", "init_std", "base_width", "rope_base")


def read_tensors(path: Path) -> tuple[dict[str, NDArray], dict[str, str]]:
    """The arrays and the metadata."""
    library = require("safetensors", "models")
    try:
        with library.safe_open(path, "np") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except (OSError, TypeError, AttributeError, library.SafetensorError) as error:
        raise UserError(f"cannot read {path} as safetensors ({error}); check the file") from None


def write_tensors(path: Path, arrays: Mapping[str, ArrayLike], metadata: dict[str, str]) -> None:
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


def checked(arrays: Mapping[str, ArrayLike], name: str, shape: tuple[int, ...]) -> NDArray:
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


def check_expressible(model: Model, theirs: Model, free: Collection[str], target: str) -> None:
    """Refuse a model that differs from `theirs` in any key but the `free` ones.

    So a key that is added later is refused until the format is taught it. An option changes a
    model only through a plugin's part, which is refused by its own key.
    """
    own, wanted = (flatten({"model": one}) for one in (model, theirs))
    own |= {"model.kv_heads": model.kv_heads, "model.head_size": model.head_size}
    wanted |= {"model.kv_heads": model.heads, "model.head_size": model.width / model.heads}

    def shown(value: object) -> str:
        return value if isinstance(value, str) else str(value).lower().removesuffix(".0")

    wrong = [
        f"{key} is {shown(own[key])} and must be {shown(value)}"
        for key, value in wanted.items()
        if key.removeprefix("model.") not in (*free, *WITHOUT_EFFECT) and own[key] != value
    ]
    if wrong:
        raise UserError(
            f"{target} cannot express this model ({'; '.join(wrong)}); use --format safetensors"
        )
