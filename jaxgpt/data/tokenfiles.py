"""Flat files of token ids, which may be larger than memory."""

import contextlib
import hashlib
import json
import logging
import mmap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from numpy.typing import DTypeLike, NDArray

from jaxgpt.errors import UserError

log = logging.getLogger("jaxgpt")

# A smaller file is cheap to read again, and to keep in memory.
LARGE = 2**25
WINDOWS_AT_ONCE = 64


class LargeTokens(np.memmap):
    """Lets go of the pages that it touches, so that a long run does not come to hold the file."""

    def take(self, indices: Any, *args: Any, **options: Any) -> Any:
        plain, pages = np.asarray(self), self.base
        if np.ndim(indices) != 2 or not isinstance(pages, mmap.mmap):
            return plain.take(indices, *args, **options)
        pages.madvise(mmap.MADV_RANDOM)
        parts = []
        for rows in np.array_split(indices, len(indices) // WINDOWS_AT_ONCE + 1):
            parts.append(plain.take(rows, *args, **options))
            pages.madvise(mmap.MADV_DONTNEED)
        return np.concatenate(parts)


def map_tokens(path: Path, dtype: DTypeLike) -> NDArray:
    size = path.stat().st_size
    if size % np.dtype(dtype).itemsize:
        raise UserError(f"{path} ends in the middle of a token; restore it, or make it again")
    if not size:  # An empty file cannot be mapped.
        return np.empty(0, dtype)
    kind = LargeTokens if size >= LARGE and hasattr(mmap, "MADV_DONTNEED") else np.memmap
    return kind(path, dtype, mode="r")


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def tally(path: Path) -> list[int]:
    """How often each 16-bit id occurs, up to the highest one."""
    counts = np.zeros(2**16, np.int64)
    with path.open("rb") as file:
        while block := file.read(2**21):
            counts += np.bincount(np.frombuffer(block, "<u2"), minlength=2**16)
    return np.trim_zeros(counts, "b").tolist()


def remembered(measure: Callable[[Path], Any], path: Path) -> Any:
    """`measure(path)`, which reads a large file only once for as long as it stays as it is."""
    stat = path.stat()
    if stat.st_size < LARGE:
        return measure(path)
    key = (measure.__name__, path.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    folder = platformdirs.user_cache_path("jaxgpt") / "corpora"
    note = folder / hashlib.sha256(ascii(key).encode()).hexdigest()
    with contextlib.suppress(OSError, ValueError):
        return json.loads(note.read_bytes())
    log.info("Reading %s once for its %s.", path, measure.__name__)
    value = measure(path)
    with contextlib.suppress(OSError):  # A torn note is not valid JSON, and so does no harm.
        folder.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps(value))
    return value
