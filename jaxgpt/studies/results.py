"""What a study found, as it is stored in results.json. Nothing here imports JAX."""

from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from jaxgpt.errors import UserError
from jaxgpt.storage.arrays import read_arrays

RESULTS = "results.json"
SOURCES = "sources.json"
CURVE_POINTS = 200

Phase = Literal["sweep", "tune", "confirm"]
Unit = Literal["nats per token", "bits per byte"]
Verdict = Literal["better", "worse", "inconclusive"]


class Result(Struct, frozen=True):
    """One row of results.csv. Losses are in nats per token; None if diverged or not measured."""

    run: str
    """Names the training run. Rows with equal config and seed share one."""
    phase: Phase
    arm: str
    seed: int
    point: dict[str, Any]
    """The value of each varied key."""
    status: Literal["ok", "diverged"]
    train_loss: float | None
    valid_loss: float | None
    valid_bits_per_byte: float | None
    test_loss: float | None
    test_bits_per_byte: float | None
    parameters: int
    tokens: int
    seconds: float
    cohort: str
    member: int

    def valid_score(self, unit: Unit) -> float | None:
        return self.valid_loss if unit == "nats per token" else self.valid_bits_per_byte

    def test_score(self, unit: Unit) -> float | None:
        return self.test_loss if unit == "nats per token" else self.test_bits_per_byte


class Point(Struct, frozen=True):
    """One arm at one point of the grid, over its seeds."""

    arm: str
    point: dict[str, Any]
    seeds: int
    diverged: int
    valid_loss: float | None
    """The mean over seeds, in the study's unit; None if any of them diverged."""
    spread: float | None
    """The standard deviation over seeds."""


class Arm(Struct, frozen=True):
    """An arm at its tuned point, on the confirmation seeds."""

    name: str
    point: dict[str, Any]
    values: list[float | None]
    """The test score of each seed, in the study's unit; None where it diverged."""
    mean: float | None
    parameters: int
    tokens: int
    """Trained on by one run, leaving out diverged runs if there are others."""
    seconds: float
    """Of training, for one run."""
    tuning_runs: int
    train_bytes: int | None = None
    """About how much text those tokens stand for, if the arms' tokenizers differ."""


class Difference(Struct, frozen=True):
    """An arm minus the baseline, paired by seed: below 0 is better. The interval is 95%."""

    name: str
    difference: float | None
    """The mean, unless `reason` says that it is the median; None if any run diverged."""
    low: float | None
    high: float | None
    p: float | None
    """Holm-adjusted; None where the verdict does not come from a test."""
    verdict: Verdict
    reason: str
    seeds_needed: int | None = None


class Comparison(Struct, frozen=True):
    seeds: list[int]
    arms: list[Arm]
    """The baseline comes first."""
    differences: list[Difference]
    exploratory: bool
    """Whether the study was changed after an earlier look at its test scores."""
    test_tokens: int | None = None
    """The size of the test set, under the baseline's tokenizer."""
    test_bytes: int | None = None
    test_documents: int | None = None

    @property
    def test_size(self) -> str:
        """In words; empty for results that were stored without it."""
        sizes = {
            "tokens": self.test_tokens,
            "bytes": self.test_bytes,
            "documents": self.test_documents,
        }
        return ", ".join(f"{size:,} {unit}" for unit, size in sizes.items() if size)


class Curves(Struct, frozen=True):
    """Learning curves in nats per token, NaN after a divergence. Long ones are block means."""

    steps: NDArray
    loss: NDArray
    valid_steps: NDArray
    valid_loss: NDArray


class Study(Struct, frozen=True):
    path: str
    """The folder with these results. It is not stored, so the directory can move."""
    unit: Unit
    varied: list[str]
    """The dotted keys that differ between points or arms."""
    results: list[Result]
    points: list[Point]
    """Of the sweep or of the tuning, best first."""
    comparison: Comparison | None
    notes: list[str]
    """What a reader must know to weigh the result, in whole sentences."""
    runs: int
    """Rows of results."""
    trained: int
    """How many runs the latest call trained."""
    comparable: bool = True
    """Whether all points were scored on the same validation text. If not, none is best."""

    @property
    def best(self) -> Point | None:
        if not self.comparable:
            return None
        return next((point for point in self.points if point.valid_loss is not None), None)

    def distinctive(self, arm: Arm) -> dict[str, Any]:
        """An arm's settings that were tuned, or that differ from the baseline's."""
        baseline = self.comparison.arms[0].point if self.comparison else {}
        tried = [point.point for point in self.points if point.arm == arm.name]
        return {
            key: value
            for key, value in arm.point.items()
            if value != baseline.get(key) or any(value != other[key] for other in tried)
        }

    def curves(self, results: list[Result]) -> list[Curves]:
        """The learning curves of each result, with at most CURVE_POINTS training losses."""
        stored, cohorts = {}, study_directory(Path(self.path)) / "cohorts"
        for cohort in {result.cohort for result in results}:
            own = stored[cohort] = read_arrays(cohorts / cohort / "curves.npz")
            own["loss"] = block_means(own["loss"], CURVE_POINTS)
            own["steps"] = block_means(own["steps"], CURVE_POINTS)
        rows = ((stored[result.cohort], result.member) for result in results)
        return [
            Curves(own["steps"], own["loss"][i], own["valid_steps"], own["valid_loss"][i])
            for own, i in rows
        ]


def study_directory(folder: Path) -> Path:
    """Where the runs are: a directory's later studies keep their results one level below it."""
    parent = folder.resolve().parent
    below = (folder / RESULTS).exists() and not (folder / "study.json").exists()
    if below and (parent / SOURCES).exists():
        return folder.parent if folder.parent.resolve() == parent else parent
    return folder


def block_means(values: NDArray, most: int) -> NDArray:
    """The last axis, averaged over at most `most` blocks whose sizes differ by one at most."""
    length = values.shape[-1]
    if length <= most:
        return values
    edges = np.arange(most + 1) * length // most
    return np.add.reduceat(values, edges[:-1], axis=-1) / np.broadcast_to(
        np.diff(edges), (*values.shape[:-1], most)
    )


def load_study(path: str | Path) -> Study:
    """The results of the sweep or comparison in a study directory, or in a folder of one."""
    file = Path(path) / RESULTS
    try:
        return msgspec.convert(msgspec.json.decode(file.read_bytes()) | {"path": str(path)}, Study)
    except (OSError, msgspec.MsgspecError) as error:
        raise UserError(f"cannot read {file} ({error}); run the study to its end first") from None
