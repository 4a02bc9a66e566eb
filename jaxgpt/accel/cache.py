"""JAX's persistent compilation cache."""

import contextlib
import os
import sys
import zlib
from pathlib import Path

import jax
import platformdirs
from jax.experimental.compilation_cache.compilation_cache import reset_cache


class CheckedCache:
    """A store in which a damaged entry is a miss, and one that cannot be written is skipped.

    JAX's own warns on every run about such an entry and never replaces it. Where it compresses
    with zstd it keeps no checksum, so it would run damaged machine code.
    """

    def __init__(self, folder: str) -> None:
        self._path = Path(folder)  # JAX reads this attribute.

    def get(self, key: str) -> bytes | None:
        try:
            entry = (self._path / key).read_bytes()
        except OSError:
            return None
        return entry[4:] if entry[4:] and entry[:4] == checksum(entry[4:]) else None

    def put(self, key: str, value: bytes) -> None:
        with contextlib.suppress(OSError):
            self._path.mkdir(parents=True, exist_ok=True)
            (self._path / key).write_bytes(checksum(value) + value)


def checksum(value: bytes) -> bytes:
    return zlib.crc32(value).to_bytes(4)


def enable_cache() -> None:
    """Keep compiled programs between processes, in the user's cache folder.

    This sets global JAX options, except those that the user has set.
    """
    options = jax.config.values
    if (folder := options["jax_compilation_cache_dir"]) is None:
        folder = str(platformdirs.user_cache_path("jaxgpt") / "compiled")
        jax.config.update("jax_compilation_cache_dir", folder)
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # Buckets and size limits need JAX's own store. There is no public way to supply another; if
    # a release moves this module or renames this function, JAX's own is used.
    private = sys.modules.get("jax._src.compilation_cache")
    if private and "://" not in folder and options["jax_compilation_cache_max_size"] == -1:
        private.get_file_cache = lambda path: (CheckedCache(path), path)  # type: ignore[attr-defined]
    reset_cache()  # JAX otherwise settles on a cache, or on none, when it first compiles.
