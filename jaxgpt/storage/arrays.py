"""Two ways to keep named arrays on a disk: orbax for a run, and one NumPy file for a cohort."""

import contextlib
import importlib
import io
import logging
import re
import threading
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxgpt.errors import UserError
from jaxgpt.storage.files import write_whole

Arrays = dict[str, Any]

# orbax numbers its operations globally, so those of two threads trip over each other.
ORBAX_LOCK = threading.Lock()
# NumPy parses a header with `ast`, which before Python 3.11.8 fails in two threads at once.
NUMPY_LOCK = threading.Lock()


class Store(NamedTuple):
    write: Callable[[Path, Arrays], None]
    read: Callable[[Path, Callable[[str], bool]], Arrays]
    """The arrays whose names are wanted."""
    together: bool
    """Whether all processes must make each call."""


def import_orbax() -> ModuleType:
    """It takes a seventh of a second, and most commands can do without it or wait for it later."""
    return importlib.import_module("orbax.checkpoint.experimental.v1")


@contextlib.contextmanager
def orbax() -> Iterator[ModuleType]:
    ocp = import_orbax()
    options = ocp.Context()
    # With OCDBT, a checkpoint under a path with brackets saves and then cannot be loaded.
    options.array.saving.use_ocdbt = False
    options.array.saving.use_compression = False  # Weights hardly compress.
    # A save is waited for, so it needs no copy of the arrays, which would double their memory.
    options.memory.deepcopy_host_arrays = False
    options.pytree.loading.partial_load = True

    # orbax warns that OCDBT files are missing, and logs a traceback for each error that it raises.
    def silence(record: logging.LogRecord) -> bool:
        return False

    with ORBAX_LOCK, options:
        logging.getLogger("absl").addFilter(silence)
        try:
            yield ocp
        finally:
            logging.getLogger("absl").removeFilter(silence)


def storable(array: Any) -> Any:
    """An array that is cut up stays on its devices, and each process writes its own shards."""
    return np.asarray(array) if getattr(array, "is_fully_replicated", True) else array


def write_orbax(path: Path, arrays: Arrays) -> None:
    try:
        with orbax() as ocp:
            ocp.save(path, {name: storable(array) for name, array in arrays.items()})
    except ValueError as error:  # How tensorstore reports a full disk.
        raise OSError(re.sub(r" \[\w+='.*", "", str(error)).rpartition(": ")[2]) from None


def read_orbax(path: Path, wanted: Callable[[str], bool]) -> Arrays:
    with orbax() as ocp:
        stored = ocp.metadata(path).metadata
        target = {name: np.empty(a.shape, a.dtype) for name, a in stored.items() if wanted(name)}
        return ocp.load(path, target) if target else {}


def write_arrays(path: Path, arrays: Arrays) -> None:
    np.savez(buffer := io.BytesIO(), **arrays)
    write_whole(path.with_suffix(".npz"), buffer.getvalue())


def read_arrays(path: Path, wanted: Callable[[str], bool] = bool) -> dict[str, NDArray]:
    try:
        with NUMPY_LOCK, path.with_suffix(".npz").open("rb") as file:
            stored = np.load(file, allow_pickle=False)
            return {name: stored[name] for name in stored if wanted(name)}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{path} is missing or damaged ({error}); delete its folder and repeat the study"
        ) from None


ORBAX = Store(write_orbax, read_orbax, together=True)
# Cohorts save at their own times, in many threads and on many hosts, which orbax cannot do.
NUMPY = Store(write_arrays, read_arrays, together=False)
