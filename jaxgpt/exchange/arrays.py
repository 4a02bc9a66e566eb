"""Named arrays in safetensors files, and the checks that every format needs."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxgpt.config import Model, flatten
from jaxgpt.errors import UserError, require

# These change nothing that trained weights compute, in a format without RoPE and muP.
WITHOUT_EFFECT = ("dropout", "init", "init_std", "base_width", "rope_base")


class Tensors(Mapping[str, NDArray]):
    """The arrays of some files. Each is read when it is asked for, so only one takes memory."""

    def __init__(self, *paths: Path) -> None:
        self.paths: dict[str, Path] = {}
        for path in paths:
            with opened(path) as file:
                self.paths |= dict.fromkeys(file.keys(), path)
                self.metadata: dict[str, str] = file.metadata() or {}

    def __getitem__(self, name: str) -> NDArray:
        # A file that stayed open would keep in memory all that has been read of it.
        with opened(self.paths[name]) as file:
            return file.get_tensor(name)

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        """By the file's header alone. Whole numbers would be quantized weights."""
        if name not in self.paths:
            raise damaged(name, "is missing")
        with opened(self.paths[name]) as file:
            entry = file.get_slice(name)
            found, dtype = tuple(entry.get_shape()), entry.get_dtype()
        if found != shape:
            raise UserError(
                f"the model's array {name!r} is {found}, not {shape} as its config says; give "
                "weights and a config of the same model"
            )
        if dtype not in ("F64", "F32", "F16", "BF16"):
            raise damaged(name, f"is of the type {dtype}")

    def __iter__(self) -> Iterator[str]:
        return iter(self.paths)

    def __len__(self) -> int:
        return len(self.paths)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    library = require("safetensors", "models")
    try:
        with library.safe_open(path, "np") as file:
            yield file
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
    except UserError:
        raise
    except KeyError:
        problem = "is missing"
    except (TypeError, ValueError, OverflowError):
        problem = "is not an array of numbers"
    else:
        if array.shape == shape and np.isfinite(array).all():
            return array
        problem = "is not finite" if array.shape == shape else f"is {array.shape}, not {shape}"
    raise damaged(name, problem)


def damaged(name: str, problem: str) -> UserError:
    return UserError(f"the model's array {name!r} {problem}; get or export a whole copy")


def mismatches(model: Model, theirs: Model, free: Collection[str]) -> list[str]:
    """How a model differs from `theirs`, in any key but the `free` ones.

    So a key that is added later is refused until the format is taught it. An option changes a
    model only through a plugin's part, which is refused by its own key.
    """
    own, wanted = (flatten({"model": one}) for one in (model, theirs))
    own |= {"model.kv_heads": model.kv_heads, "model.head_size": model.head_size}
    wanted |= {"model.kv_heads": model.heads, "model.head_size": model.width / model.heads}

    def shown(value: object) -> str:
        return value if isinstance(value, str) else str(value).lower().removesuffix(".0")

    return [
        f"{key} is {shown(own[key])} and must be {shown(value)}"
        for key, value in wanted.items()
        if key.removeprefix("model.") not in (*free, *WITHOUT_EFFECT) and own[key] != value
    ]


def check_expressible(wrong: list[str], target: str) -> None:
    if wrong:
        raise UserError(
            f"{target} cannot express this model ({'; '.join(wrong)}); use --format safetensors"
        )
