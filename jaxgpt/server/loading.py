"""Runs that begin from a request's text: in the served directory, or in one beside it."""

import glob
import itertools
import shutil
from pathlib import Path

from jaxgpt.errors import UserError
from jaxgpt.runs.configure import configure
from jaxgpt.runs.directory import MANIFEST, RunDirectory
from jaxgpt.runs.run import Run, load
from jaxgpt.runs.train import train
from jaxgpt.storage.checkpoints import Checkpoints
from jaxgpt.storage.files import LOCK, PARTIAL, STAMP, sync, write_json, write_whole, writing

TEXT = "loaded.txt"
STAGE = f".load{PARTIAL}"
# `jaxgpt train` also names its runs RUN-2 and RUN-3, so the server marks its own.
BESIDE = "beside"


def neighbours(home: Path) -> list[Path]:
    """The runs that were begun beside `home`, oldest first."""
    marks = home.parent.glob(f"{glob.escape(home.name)}-*/{BESIDE}")
    numbers = {mark.parent: mark.parent.name.removeprefix(f"{home.name}-") for mark in marks}
    return sorted((p for p in numbers if numbers[p].isdecimal()), key=lambda p: int(numbers[p]))


def new_neighbour(home: Path) -> Path:
    """Its number is above those of the others, even if one of them has been deleted."""
    last = max((int(path.name.rpartition("-")[2]) for path in neighbours(home)), default=1)
    paths = (home.with_name(f"{home.name}-{n}") for n in itertools.count(last + 1))
    path = next(path for path in paths if not path.exists())
    with writing(path.parent):
        path.mkdir()
    return path


def open_run(path: Path) -> Run | None:
    """None for a directory that is new, or in which `begin` was cut short."""
    directory = RunDirectory(path)
    if directory.config_file.exists():
        ours = Path(directory.config().data.name) == path / TEXT
        empty = ours and not Checkpoints(directory.checkpoints).names()
    else:
        empty = all(file.name == MANIFEST for file in path.glob("[!.]*"))
    return None if empty else load(path)


def replaceable(run: Run | None) -> bool:
    """Only a run that /load made and nothing has trained: an imported one is at step 0 too."""
    return run is None or (run.step == 0 and Path(run.config.data.name) == run.path / TEXT)


def begin(path: Path, text: str, preset: str | None) -> None:
    """Build the run aside and move it in, so that text that is refused changes nothing."""
    stage = path / STAGE
    shutil.rmtree(stage, ignore_errors=True)
    try:
        stage.mkdir()
        # Without a manifest, `train` would take the text for a stranger's file.
        write_json(stage / MANIFEST, STAMP)
        write_whole(stage / TEXT, text.encode(errors="surrogatepass"))
        train(configure(stage / TEXT, preset=preset), stage, stop_at=0, quiet=True)
        move_in(RunDirectory(stage), RunDirectory(path))
    except UserError as error:
        raise UserError(str(error).replace(str(stage / TEXT), "the text")) from None
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def move_in(new: RunDirectory, old: RunDirectory) -> None:
    """Checkpoints leave first and arrive last: in between, the directory counts as new."""
    trash = new.path / PARTIAL
    first = (new.path / MANIFEST, new.config_file)
    rest = set(new.path.iterdir()) - {*first, new.path / LOCK, new.checkpoints}
    if old.checkpoints.exists():
        old.checkpoints.rename(trash)
    (old.path / "documents.npy").unlink(missing_ok=True)  # Running text has none to replace it.
    for source in (*first, *rest, new.checkpoints):
        source.replace(old.path / source.name)
    sync(old.path)
    sync(old.path.parent)
