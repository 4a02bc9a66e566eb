"""What a run directory says about its training, read without JAX."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from jaxgpt.config import flatten
from jaxgpt.errors import UserError
from jaxgpt.runs.directory import RunDirectory
from jaxgpt.storage.files import read_json
from jaxgpt.studies.results import Curves, block_means

CONFIG = "config.toml"
CHUNK_BYTES = 2**22


class Metrics(msgspec.Struct, gc=False):
    step: int
    loss: float | None
    lr: float | None = None
    valid_loss: float | None = None


class Outcome(msgspec.Struct):
    """The part of a checkpoint's progress that a report shows."""

    diverged_at: int | None = None
    valid_loss: float | None = None
    tokens: int | None = None
    seconds: float | None = None


class Record(NamedTuple):
    path: Path
    settings: dict[str, Any]
    data_hash: str | None
    steps: int
    curves: Curves
    rates: NDArray
    """The learning rate at each of `curves.steps`."""
    outcome: Outcome

    @property
    def status(self) -> str:
        if self.outcome.diverged_at is not None:
            return "diverged"
        return "stopped" if self.steps < self.settings["train.steps"] else "ok"


def read_metrics(path: Path) -> NDArray:
    """Rows of step, loss, rate and validation loss, with NaN for what is missing."""
    chunks, decoder = [np.empty((4, 0))], msgspec.json.Decoder(Metrics)
    if not path.exists():
        return chunks[0]
    with path.open("rb") as file:
        while text := file.read(CHUNK_BYTES) + file.readline():
            # A run that is training, or was killed, may end in half a line.
            lines = decoder.decode_lines(text[: text.rfind(b"\n") + 1])
            fields = [[getattr(line, name) for line in lines] for name in Metrics.__struct_fields__]
            chunks.append(np.array(fields, float))
            if not text.endswith(b"\n"):
                break
    return np.concatenate(chunks, axis=1)


def read_outcome(run: Path) -> Outcome:
    for path in sorted(run.glob("checkpoints/[0-9]*/progress.json"), reverse=True):
        try:
            return msgspec.json.decode(path.read_bytes(), type=tuple[Outcome])[0]
        except (OSError, msgspec.MsgspecError):
            continue  # Damaged, or just replaced by a trainer.
    return Outcome()


def read_run(path: Path, points: int) -> Record:
    """Curves longer than `points` become block means."""
    config = RunDirectory(path).config()
    file = path / "metrics.jsonl"
    try:
        metrics = read_metrics(file)
    except (OSError, msgspec.MsgspecError) as error:
        raise UserError(f"cannot read {file} ({error}); restore it from a copy") from None
    steps, loss, rates = block_means(metrics[:3], points)
    valid_steps, valid_loss = block_means(metrics[::3, ~np.isnan(metrics[3])], points)
    return Record(
        path,
        {key: value for key, value in flatten(config).items() if not key.startswith("sample.")},
        read_json(path / "manifest.json").get("data_hash"),
        int(metrics[0].max(initial=0)),
        Curves(steps, loss, valid_steps, valid_loss),
        rates,
        read_outcome(path),
    )
