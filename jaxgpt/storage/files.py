"""Files that appear whole or not at all, in a directory that one process owns."""

import contextlib
import itertools
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from jaxgpt.errors import UserError

FORMAT = 2
STAMP = {"program": "jaxgpt", "format": FORMAT}
"""What the file that marks a directory as ours begins with."""
LOCK = ".lock"
PARTIAL = ".partial"


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_whole(path: Path, content: bytes | str) -> None:
    partial = path.with_name(f".{path.name}{PARTIAL}")
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_whole(path, json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is missing or damaged ({error}); restore it from a copy") from None


def fresh_directory(parent: Path, label: str) -> Path:
    """A new, empty directory named after the time."""
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{label}"
    for attempt in itertools.count(1):
        path = parent / (stem if attempt == 1 else f"{stem}-{attempt}")
        with writing(parent):
            parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                path.mkdir()
                break
    return path


@contextlib.contextmanager
def writing(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"cannot write to {directory}: {error.strerror or error}; what was saved before is "
            "intact, so put that right and repeat the command"
        ) from None


def is_marker(path: Path) -> bool:
    """Other programs write a manifest.json too."""
    try:
        return json.loads(path.read_bytes())["program"] == STAMP["program"]
    except (OSError, ValueError, LookupError, TypeError):
        return False


@contextlib.contextmanager
def own(directory: Path, marker: str, kind: str) -> Iterator[None]:
    """Hold a directory that is new, empty, or ours, which the file `marker` shows."""
    with writing(directory):
        if directory.is_file():
            raise UserError(f"{directory} is a file; name a folder with --out")
        names = [path.name for path in directory.iterdir()] if directory.exists() else []
        used = any(name != LOCK and not name.endswith(PARTIAL) for name in names)
        if used and not is_marker(directory / marker):
            raise UserError(
                f"{directory} holds other files and is not a {kind}; choose another --out"
            )
        directory.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(directory / LOCK)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(
                f"{directory} is in use by another process; wait for it, or choose another --out"
            ) from None
        try:
            yield
        finally:
            lock.release()
