"""The run that a server stands for. All its state is on the disk; this holds a copy to sample."""

import itertools
import shutil
from pathlib import Path

from jaxgpt.errors import UserError
from jaxgpt.runs.configure import configure
from jaxgpt.runs.directory import MANIFEST, RunDirectory
from jaxgpt.runs.run import Run, load
from jaxgpt.runs.train import train
from jaxgpt.storage.checkpoints import Checkpoints
from jaxgpt.storage.files import LOCK, PARTIAL, STAMP, own, sync, write_json, write_whole, writing

TEXT = "loaded.txt"
STAGE = f".load{PARTIAL}"


class Conflict(UserError):
    """The request is sound, but the run is in no state for it."""


class Service:
    """One thread at a time may `load` or `train`, while any number read `run`."""

    def __init__(self, path: str | Path) -> None:
        self.home = self.path = Path(path).resolve()
        with writing(self.path):
            self.run = open_run(self.path)
        if self.run is None:
            with own(self.path, MANIFEST, "run"):  # Refuse a wrong folder now, not at /load.
                pass

    def current(self) -> Run:
        if self.run is None:
            raise Conflict("this run has no text yet; POST /load first")
        return self.run

    def load(self, text: str, preset: str | None, beside: bool) -> Run:
        """Begin a run on `text`: here, or in a new directory that is served from then on."""
        path = self.new_neighbour() if beside else self.path
        try:
            with own(path, MANIFEST, "run"):
                check_replaceable(open_run(path))  # Another process may have trained it.
                begin(path, text, preset)
        except UserError:
            if beside:
                shutil.rmtree(path)
            raise
        run = load(path)
        self.path, self.run = path, run
        return run

    def new_neighbour(self) -> Path:
        paths = (self.home.with_name(f"{self.home.name}-{n}") for n in itertools.count(2))
        path = next(path for path in paths if not path.exists())
        with writing(path.parent):
            path.mkdir()
        return path

    def train(self, steps: int) -> Run:
        """Once this returns, the steps are on the disk."""
        run = load(self.current().path)  # Another process may have trained it further.
        if run.status == "stopped":
            run = train(run.config, run.path, stop_at=run.step + steps, quiet=True)
        self.run = run
        return run


def open_run(path: Path) -> Run | None:
    """None for a directory that is new, or in which `begin` was cut short."""
    directory = RunDirectory(path)
    if directory.config_file.exists():
        ours = Path(directory.config().data.name) == path / TEXT
        blank = ours and not Checkpoints(directory.checkpoints).names()
    else:
        blank = all(file.name == MANIFEST for file in path.glob("[!.]*"))
    return None if blank else load(path)


def replaceable(run: Run | None) -> bool:
    """Only a run that /load made and nothing has trained: an imported one is at step 0 too."""
    return run is None or (run.step == 0 and Path(run.config.data.name) == run.path / TEXT)


def check_replaceable(run: Run | None) -> None:
    if not replaceable(run):
        raise Conflict(
            'this run already holds a model, which /load would lose; add "beside": true to '
            "begin a new run beside it"
        )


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
