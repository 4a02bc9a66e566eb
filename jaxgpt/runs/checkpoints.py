"""orbax checkpoints, made durable and checked: orbax alone loads most flipped bits silently."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import msgspec
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp

from jaxgpt.errors import UserError
from jaxgpt.runs.files import PARTIAL, sync
from jaxgpt.training.loop import Progress, Trainer

log = logging.getLogger("jaxgpt")

CHECKSUMS = "checksums.json"

# orbax warns on every save that it has no OCDBT files to merge.
logging.getLogger("absl").addFilter(lambda record: "merge of OCDBT" not in str(record.msg))


def context() -> ocp.Context:
    options = ocp.Context()
    # With OCDBT, a checkpoint under a path with brackets saves and then cannot be loaded.
    options.array.saving.use_ocdbt = False
    options.array.saving.use_compression = False  # Weights hardly compress.
    options.pytree.loading.partial_load = True
    return options


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def named(tree: Any) -> dict[str, Any]:
    """Leaves by dotted name. Empty branches and container types are no part of the format."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


class Checkpoints:
    """A folder that holds the two newest checkpoints."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.latest: Path | None = None
        """The last one known to be whole."""

    def names(self) -> list[Path]:
        """Newest first."""
        found = self.folder.iterdir() if self.folder.is_dir() else []
        return sorted((path for path in found if path.name[0].isdigit()), reverse=True)

    def save(self, arrays: dict[str, Any], progress: list[Progress]) -> None:
        stopped = all(member.diverged_at is not None for member in progress)
        name = f"{max(member.step for member in progress):010}{'-diverged' if stopped else ''}"
        final, partial = self.folder / name, self.folder / PARTIAL
        if final == self.latest:
            return
        self.remove(partial)
        try:
            partial.mkdir(parents=True)
            write_arrays(partial / "arrays", named(arrays))
            (partial / "progress.json").write_bytes(msgspec.json.encode(progress))
            files = [path for path in partial.rglob("*") if path.is_file()]
            sums = {path.relative_to(partial).as_posix(): digest(path) for path in files}
            (partial / CHECKSUMS).write_text(json.dumps(sums, separators=(",", ":")))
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
                sums = json.loads((path / CHECKSUMS).read_bytes())
                if any(digest(path / name) != sums[name] for name in sums):
                    raise ValueError("a checksum differs")
                progress = msgspec.json.decode(
                    (path / "progress.json").read_bytes(), type=list[Progress]
                )
                arrays = read_arrays(path / "arrays", wanted(progress))
            except (OSError, ValueError) as error:
                if not path.exists():  # A trainer has just replaced it.
                    return self.load(wanted)
                if isinstance(error, UserError):
                    raise
                log.warning("Checkpoint %s is damaged (%s); trying the one before.", path, error)
                continue
            self.latest = path
            return arrays, progress
        if names:
            raise UserError(
                f"every checkpoint in {self.folder} is damaged; restore one from a copy"
            )
        return None

    def resume(self, trainer: Trainer) -> bool:
        """Put the newest whole checkpoint into `trainer`, if there is one."""
        found = self.load(trainer.snapshot_shapes)
        if found:
            trainer.restore(*found)
        return bool(found)


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    try:
        with context():
            ocp.save(path, jax.device_get(arrays))
    except ValueError as error:  # How tensorstore reports a full disk.
        raise OSError(str(error).split(" [")[0]) from None


def read_arrays(path: Path, shapes: Any) -> Any:
    wanted = named(shapes)
    with context():
        stored = ocp.metadata(path).metadata
        groups = {name.partition(".")[0] for name in wanted}
        held = {
            name: leaf.shape for name, leaf in stored.items() if name.partition(".")[0] in groups
        }
        if held != {name: leaf.shape for name, leaf in wanted.items()}:
            raise UserError(
                f"{path} does not hold the model that the config describes; undo any edit"
            )
        target = {name: np.empty(leaf.shape, stored[name].dtype) for name, leaf in wanted.items()}
        arrays = ocp.load(path, target)
    return jax.tree.unflatten(jax.tree.structure(shapes), [arrays[name] for name in wanted])
