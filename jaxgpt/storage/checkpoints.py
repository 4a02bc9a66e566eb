"""Checkpoints, made durable and checked: orbax alone loads most flipped bits silently."""

import logging
import os
import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import msgspec

from jaxgpt.accel import hosts
from jaxgpt.data.tokenfiles import checksum
from jaxgpt.engine.progress import Progress
from jaxgpt.errors import UserError
from jaxgpt.storage.arrays import ORBAX, Store
from jaxgpt.storage.files import PARTIAL, sync
from jaxgpt.storage.migrations import named_moments

log = logging.getLogger("jaxgpt")

CHECKSUMS = "checksums.json"
# What an array's folders and small files take on a disk.
FILE_OVERHEAD = 2**15
NAME = re.compile(r"\d{10}(-diverged)?")


class Damaged(Exception):
    """A checkpoint's files are not as they were written."""


class Mismatch(UserError):
    """A whole checkpoint holds other arrays than are wanted."""


def checksums(folder: Path, names: Iterable[str]) -> bytes:
    return msgspec.json.encode({name: checksum(folder / name) for name in names})


def named(tree: Any) -> dict[str, Any]:
    """Leaves by dotted name. Empty branches and container types are no part of the format."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def map_named(function: Callable[[str, Any], Any], tree: Any) -> Any:
    """The same tree, with `function(name, leaf)` for each leaf."""
    leaves = [function(name, leaf) for name, leaf in named(tree).items()]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


class Checkpoints:
    """A folder that holds the two newest checkpoints."""

    def __init__(self, folder: Path, store: Store = ORBAX) -> None:
        self.folder, self.store = folder.resolve(), store
        # orbax's storage layer spells every path in UTF-8, whatever the locale.
        if os.fsencode(self.folder) != str(self.folder).encode(errors="replace"):
            raise UserError(f"the path {folder} is not UTF-8; rename it, or set PYTHONUTF8=1")
        self.latest: Path | None = None
        """The last one known to be whole."""

    def names(self) -> list[Path]:
        """Newest first."""
        found = self.folder.iterdir() if self.folder.is_dir() else []
        return sorted((path for path in found if NAME.fullmatch(path.name)), reverse=True)

    def save(self, arrays: dict[str, Any], progress: list[Progress]) -> None:
        stopped = all(member.diverged_at is not None for member in progress)
        name = f"{max(member.step for member in progress):010}{'-diverged' if stopped else ''}"
        final, partial = self.folder / name, self.folder / PARTIAL
        if final == self.latest:
            return
        if self.store.together and not hosts.is_leader():
            self.store.write(partial / "arrays", named(arrays))
            self.latest = final
            return
        self.remove(partial)
        try:
            partial.mkdir(parents=True)
            check_space(partial, arrays)
            self.store.write(partial / "arrays", named(arrays))
            (partial / "progress.json").write_bytes(msgspec.json.encode(progress))
            files = [path for path in partial.rglob("*") if path.is_file()]
            names = sorted(path.relative_to(partial).as_posix() for path in files)
            (partial / CHECKSUMS).write_bytes(checksums(partial, names))
            for path in [*partial.rglob("*"), partial]:
                sync(path)
            self.remove(final)  # Only a damaged one can be in the way.
            partial.rename(final)
            sync(self.folder)
        finally:
            self.remove(partial)
        for path in set(self.names()) - {final, self.latest}:
            self.remove(path)
        self.latest = final

    def remove(self, path: Path) -> None:
        """Rename first, so that half a checkpoint is never left under a checkpoint's name."""
        trash = self.folder / ".trash"
        shutil.rmtree(trash, ignore_errors=True)
        if path.exists():
            shutil.rmtree(path.rename(trash))

    def load(self, wanted: Callable[[list[Progress]], Any]) -> tuple[Any, list[Progress]] | None:
        """The arrays whose shapes `wanted` gives, from the newest whole checkpoint if any."""
        names = self.names()
        for path in names:
            try:
                found = read_checkpoint(path, wanted, self.store)
            except Exception as error:  # orbax has many ways to say that a file is gone.
                if not os.path.lexists(path):  # A trainer has just replaced it.
                    return self.load(wanted)
                if not isinstance(error, Damaged):
                    raise
                log.warning("Checkpoint %s is damaged (%s), so it is skipped.", path, error)
                continue
            self.latest = path
            return found
        if names:
            raise UserError(
                f"every checkpoint in {self.folder} is damaged; restore one from a copy"
            )
        return None


def read_checkpoint(
    path: Path, wanted: Callable[[list[Progress]], Any], store: Store
) -> tuple[Any, list[Progress]]:
    try:
        stored = (path / CHECKSUMS).read_bytes()
        # Comparing the bytes also shows damage to the list itself.
        if checksums(path, msgspec.json.decode(stored, type=dict[str, str])) != stored:
            raise ValueError("a checksum differs")
        progress = msgspec.json.decode((path / "progress.json").read_bytes(), type=list[Progress])
    except (
        FileNotFoundError,
        NotADirectoryError,
        IsADirectoryError,
        ValueError,
        msgspec.DecodeError,
    ) as error:
        raise Damaged(error) from None
    except OSError as error:  # It may pass, and a damaged checkpoint would be replaced.
        raise UserError(
            f"cannot read {path}: {error.strerror}; put that right and try again"
        ) from None
    shapes = wanted(progress)
    expected = {name: leaf.shape for name, leaf in named(shapes).items()}
    groups = {name.partition(".")[0] for name in expected}
    arrays = store.read(path / "arrays", lambda name: name.partition(".")[0] in groups)
    arrays = named_moments(arrays, named(shapes))
    if {name: array.shape for name, array in arrays.items()} != expected:
        raise Mismatch(
            f"{path} does not hold the model and optimizer that the config and the code describe; "
            "undo any edit, to a plugin too"
        )
    return map_named(lambda name, _: arrays[name], shapes), progress


def check_space(folder: Path, arrays: Any) -> None:
    """When the disk fills midway, orbax prints a traceback for each write that is under way."""
    needed = sum(array.nbytes + FILE_OVERHEAD for array in jax.tree.leaves(arrays))
    disk = shutil.disk_usage(folder)
    if disk.total and disk.free < needed:  # Some network drives report no size.
        raise OSError(f"No space left for a checkpoint of {needed / 1e6:,.1f} MB")
