"""Two ways to keep named arrays on a disk: orbax for a run, and one NumPy file for a cohort."""

import contextlib
import logging
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

Arrays = dict[str, Any]

# orbax numbers its operations globally, so those of two threads trip over each other.
ONE_AT_A_TIME = threading.Lock()


class Store(NamedTuple):
    write: Callable[[Path, Arrays], None]
    read: Callable[[Path, Callable[[str], bool]], Arrays]
    """The arrays whose names are wanted."""
    together: bool
    """Whether all processes must make each call."""


@contextlib.contextmanager
def orbax() -> Iterator[Any]:
    import orbax.checkpoint.experimental.v1 as ocp

    options = ocp.Context()
    # With OCDBT, a checkpoint under a path with brackets saves and then cannot be loaded.
    options.array.saving.use_ocdbt = False
    options.array.saving.use_compression = False  # Weights hardly compress.
    options.pytree.loading.partial_load = True

    # orbax warns that OCDBT files are missing, and logs a traceback for each error that it raises.
    def silence(record: logging.LogRecord) -> bool:
        return False

    with ONE_AT_A_TIME, options:
        logging.getLogger("absl").addFilter(silence)
        try:
            yield ocp
        finally:
            logging.getLogger("absl").removeFilter(silence)


def write_orbax(path: Path, arrays: Arrays) -> None:
    try:
        with orbax() as ocp:
            ocp.save(path, jax.device_get(arrays))
    except ValueError as error:  # How tensorstore reports a full disk.
        raise OSError(re.sub(r" \[\w+='.*", "", str(error)).rpartition(": ")[2]) from None


def read_orbax(path: Path, wanted: Callable[[str], bool]) -> Arrays:
    with orbax() as ocp:
        stored = ocp.metadata(path).metadata
        target = {name: np.empty(a.shape, a.dtype) for name, a in stored.items() if wanted(name)}
        return ocp.load(path, target) if target else {}


def write_numpy(path: Path, arrays: Arrays) -> None:
    np.savez(path.with_suffix(".npz"), **jax.device_get(arrays))


def read_numpy(path: Path, wanted: Callable[[str], bool]) -> Arrays:
    with np.load(path.with_suffix(".npz"), allow_pickle=False) as stored:
        return {name: stored[name] for name in stored if wanted(name)}


ORBAX = Store(write_orbax, read_orbax, together=True)
# Cohorts save at their own times, in many threads and on many hosts, which orbax cannot do.
NUMPY = Store(write_numpy, read_numpy, together=False)
