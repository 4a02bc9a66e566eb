"""What a study found, as it is stored in results.json. Nothing here imports JAX."""

import functools
import itertools
import operator
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import msgspec
from msgspec import Struct

from jaxgpt.errors import UserError, require
from jaxgpt.storage.arrays import read_arrays
from jaxgpt.studies.curves import Curves, member_curves
from jaxgpt.studies.goal import SHARES, Goal, Metric, Unit

if TYPE_CHECKING:
    import pandas

RESULTS = "results.json"
SOURCES = "sources.json"
CURVE_POINTS = 200
COHORT = operator.attrgetter("cohort")
# No times: those are in results.json, and without them equal studies give equal CSV files.
FIGURES = (
    "status",
    "train_loss",
    "valid_loss",
    "valid_bits_per_byte",
    "test_loss",
    "test_bits_per_byte",
    "parameters",
    "tokens",
    "run",
    "steps",
    "flops",
)

Value = bool | int | float | str | tuple[str, ...] | None
"""Of a setting. An option that none of a run's parts declares has None."""
Values = dict[str, Value]
Phase = Literal["sweep", "tune", "trial", "confirm"]
Verdict = Literal["better", "worse", "equivalent", "inconclusive"]


class Result(Struct, frozen=True):
    """One row of results.csv. Losses are in nats per token; None if diverged or not measured."""

    run: str
    """Names the training run. Rows with equal config and seed share one."""
    phase: Phase
    arm: str
    seed: int
    point: Values
    """The value of each varied key."""
    status: Literal["ok", "stopped", "diverged"]
    """`stopped` is an adaptive search's short trial."""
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
    valid_accuracy: float | None = None
    valid_exact_match: float | None = None
    test_accuracy: float | None = None
    test_exact_match: float | None = None
    target_step: int | None = None
    """The evaluation at which the run reached `train.target`, and ended."""
    steps: int | None = None
    flops: int | None = None
    """What the run really took; None in results that were stored without them."""


class Point(Struct, frozen=True):
    """One arm at one point of the grid, over its seeds."""

    arm: str
    point: Values
    seeds: int
    diverged: int
    valid_loss: float | None
    """The mean over seeds, in the study's unit; None if any of them diverged."""
    spread: float | None
    """The standard deviation of that loss over seeds."""
    valid_accuracy: float | None = None
    valid_exact_match: float | None = None
    target_step: float | None = None
    """Means too; None unless every seed has a value."""
    spreads: dict[str, float] = {}
    """The standard deviations of those three, by name."""
    missed: int = 0
    """Seeds that neither diverged nor reached the target."""


class Arm(Struct, frozen=True):
    """An arm at its tuned point, on the confirmation seeds."""

    name: str
    point: Values
    values: list[float | None]
    """Each seed's test score or steps to the target; None if it diverged or never got there."""
    mean: float | None
    parameters: int
    tokens: int
    """Trained on by one run, leaving out diverged runs if there are others."""
    seconds: float
    """Of training, for one run."""
    tuning_runs: int
    train_bytes: int | None = None
    """About how much text those tokens stand for, if the arms' tokenizers differ."""
    test_accuracy: float | None = None
    test_exact_match: float | None = None
    """Means over the seeds, where they are measured."""


class Confirmation(Struct, frozen=True):
    """A sweep's best point, trained again on seeds that had no part in choosing it."""

    point: Point
    """Its validation scores on those seeds."""
    test: float | None
    """Their mean score on the test split; None with no such split, or with a target."""
    test_spread: float | None


class Difference(Struct, frozen=True):
    """An arm minus the baseline, paired by seed. The interval is 95%.

    Below 0 is better, except in accuracy and exact match.
    """

    name: str
    difference: float | None
    """The mean, unless `reason` says that it is the median; None if any run has no score."""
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
    margin: float | None = None

    @property
    def test_size(self) -> str:
        """In words; empty for results that were stored without it."""
        sizes = {
            "tokens": self.test_tokens,
            "bytes": self.test_bytes,
            "documents": self.test_documents,
        }
        return ", ".join(f"{size:,} {unit}" for unit, size in sizes.items() if size)


class Study(Struct, frozen=True, dict=True):
    """The results of a sweep or a comparison."""

    path: str
    """The folder with these results. It is not stored, so the directory can move."""
    unit: Unit
    varied: list[str]
    """The dotted keys that differ between points or arms."""
    results: list[Result]
    points: list[Point]
    """Of the sweep or of the tuning, best first. A search's trials are only in `results`."""
    comparison: Comparison | None
    notes: list[str]
    """What a reader must know to weigh the result, in whole sentences."""
    runs: int
    """Rows of results."""
    trained: int
    """How many runs the latest call trained."""
    comparable: bool = True
    """Whether all points were scored on the same validation text. If not, none is best."""
    metric: Metric = "loss"
    target: float = 0.0
    """With `metric`, what ranked the points and decided the comparison."""
    confirmation: Confirmation | None = None

    def __repr__(self) -> str:
        text = f"<Study {self.path!r}: {self.runs:,} run{'s' * (self.runs != 1)}"
        if self.comparison:
            verdicts = ", ".join(f"{d.name!r} is {d.verdict}" for d in self.comparison.differences)
            text += f"; against {self.comparison.arms[0].name!r}, {verdicts}"
        elif self.best and self.best.point:
            text += f"; best {self.best.point}"
        return f"{text}>"

    def _repr_html_(self) -> str:
        """What Jupyter shows."""
        from jaxgpt.reports.study_display import display_study

        return display_study(self)

    @property
    def columns(self) -> list[str]:
        """Of results.csv. Those that only some studies have come last."""
        shares = [f"{split}_{name}" for split in ("valid", "test") for name in self.shares]
        target = ["target_step"] * bool(self.target)
        return ["phase", "arm", "seed", *self.varied, *FIGURES, *shares, *target]

    def rows(self) -> Iterator[list[Value]]:
        columns, varied = self.columns, set(self.varied)
        for r in self.results:
            yield [r.point.get(name) if name in varied else getattr(r, name) for name in columns]

    def frame(self) -> "pandas.DataFrame":
        """A row for each run, with the columns of results.csv and `seconds`."""
        frame = require("pandas", "notebook").DataFrame(self.rows(), columns=self.columns)
        # A score that no run has would be a column of objects, on which arithmetic fails.
        frame = frame.astype(dict.fromkeys(frame.columns[frame.isna().all()], float))
        return frame.assign(seconds=[result.seconds for result in self.results])

    @property
    def goal(self) -> Goal:
        return Goal(self.metric, self.target, self.unit)

    @functools.cached_property
    def shares(self) -> list[str]:
        """Which of `accuracy` and `exact_match` were measured."""
        return [
            name
            for name in SHARES
            if any(
                getattr(result, f"{split}_{name}") is not None
                for result in self.results
                for split in ("valid", "test")
            )
        ]

    @property
    def listed(self) -> list[Point]:
        """The points for a table: best first, or where none is best, in the study's own order."""
        if self.comparable:
            return self.points
        places = {point_key(self, row): index for index, row in enumerate(self.results)}
        return sorted(self.points, key=lambda point: places[point_key(self, point)])

    @property
    def best(self) -> Point | None:
        if not self.comparable:
            return None
        return next((point for point in self.points if point.valid_loss is not None), None)

    def distinctive(self, arm: Arm) -> Values:
        """An arm's settings that were tuned, or that differ from the baseline's."""
        baseline = self.comparison.arms[0].point if self.comparison else {}
        tried = [point.point for point in self.points if point.arm == arm.name]
        return {
            key: value
            for key, value in arm.point.items()
            if value is not None
            and (value != baseline.get(key) or any(value != other[key] for other in tried))
        }

    def curves(
        self, results: list[Result] | None = None, points: int = CURVE_POINTS
    ) -> list[Curves]:
        """The curves of each result, or of all, with at most so many `points` from steps."""
        results = self.results if results is None else results
        cohorts = study_directory(Path(self.path)) / "cohorts"
        found: dict[tuple[str, int], Curves] = {}
        for cohort, members in itertools.groupby(sorted(results, key=COHORT), COHORT):
            stored = read_arrays(cohorts / cohort / "curves.npz")
            found |= {
                (cohort, r.member): member_curves(stored, r.member, r.target_step, points)
                for r in members
            }
        return [found[result.cohort, result.member] for result in results]


def point_key(study: Study, row: Point | Result) -> tuple[Value, ...]:
    """Equal for a point and each of its runs."""
    return row.arm, *map(row.point.get, study.varied)


def study_directory(folder: Path) -> Path:
    """Where the runs are: a directory's later studies keep their results one level below it."""
    parent = folder.resolve().parent
    below = (folder / RESULTS).exists() and not (folder / "study.json").exists()
    if below and (parent / SOURCES).exists():
        return folder.parent if folder.parent.resolve() == parent else parent
    return folder


def load_study(path: str | Path) -> Study:
    """The results of the sweep or comparison in a study directory, or in a folder of one."""
    file = Path(path) / RESULTS
    try:
        stored = msgspec.json.decode(file.read_bytes(), type=dict)
        return msgspec.convert(stored | {"path": str(path)}, Study)
    except (OSError, msgspec.MsgspecError) as error:
        raise UserError(f"cannot read {file} ({error}); run the study to its end first") from None
