"""From finished runs to rows, means over seeds, and the files that hold them."""

import collections
import csv
import functools
import io
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

import msgspec

from jaxgpt.accel import hosts
from jaxgpt.config import idle_lengths
from jaxgpt.engine.progress import Progress
from jaxgpt.storage.files import write_whole
from jaxgpt.studies.candidates import Candidate, settings_in_use
from jaxgpt.studies.design import Design
from jaxgpt.studies.goal import SHARES, Goal
from jaxgpt.studies.jobs import Job
from jaxgpt.studies.location import Source
from jaxgpt.studies.plan import Cohort
from jaxgpt.studies.results import RESULTS, Point, Result, Study, Value, Values

# A spreadsheet would run text that starts with one of these.
FORMULA = ("=", "+", "-", "@", "\t", "\r")


def result_of(
    job: Job, cohort: Cohort, member: int, progress: Progress, test: dict[str, float]
) -> Result:
    ok = progress.diverged_at is None and math.isfinite(test.get("loss", 0))
    valid, scores, test = (progress.valid_loss, progress.scores, test) if ok else (None, {}, {})
    return Result(
        run=cohort.members[member].run,
        phase=job.phase,
        arm=job.arm,
        seed=job.config.seed,
        point=job.point,
        status=("stopped" if job.phase == "trial" else "ok") if ok else "diverged",
        train_loss=progress.train_loss if ok else None,
        valid_loss=valid,
        valid_bits_per_byte=job.dataset.valid.bits_per_byte(valid),
        test_loss=test.get("loss"),
        test_bits_per_byte=job.dataset.test.bits_per_byte(test.get("loss")),
        parameters=job.parameters,
        tokens=progress.tokens,
        seconds=progress.seconds,
        cohort=cohort.name,
        member=member,
        valid_accuracy=scores.get("accuracy"),
        valid_exact_match=scores.get("exact_match"),
        test_accuracy=test.get("accuracy"),
        test_exact_match=test.get("exact_match"),
        target_step=progress.target_step if ok else None,
        steps=progress.step,
        flops=round(progress.step * job.step_flops),
    )


def varied_keys(arms: Sequence[Candidate]) -> list[str]:
    named = [key for arm in arms for keys in (*arm.points, arm.own) for key in keys]
    return [key for key in dict.fromkeys(named) if key != "seed"]


def describe_points(results: Sequence[Result], arms: Sequence[Candidate]) -> list[Result]:
    """Give each row's point the value of every varied key, also those that its arm leaves alone."""
    keys, named = varied_keys(arms), {arm.name: arm for arm in arms}

    @functools.cache
    def settings(arm: str, point: tuple[tuple[str, Value], ...]) -> Values:
        config = named[arm].at(dict(point))
        own = settings_in_use(config) | dict.fromkeys(idle_lengths(config))
        return {key: own.get(key) for key in keys}

    return [
        msgspec.structs.replace(r, point=settings(r.arm, tuple(r.point.items())) | r.point)
        for r in results
    ]


def mean_of(values: Sequence[float | None]) -> float | None:
    """None unless all have a value: a run that failed is never left out."""
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known and len(known) == len(values) else None


def point_of(rows: Sequence[Result], goal: Goal) -> Point:
    losses = Goal(loss_unit=goal.loss_unit)
    others = [*(f"valid_{name}" for name in SHARES), "target_step"]
    columns = {name: [getattr(row, name) for row in rows] for name in others}
    columns["valid_loss"] = [losses.score(row, "valid") for row in rows]
    spreads = {k: statistics.stdev(v) for k, v in columns.items() if len(v) > 1 and None not in v}
    diverged = sum(row.status == "diverged" for row in rows)
    return Point(
        rows[0].arm,
        rows[0].point,
        len(rows),
        diverged,
        spread=spreads.pop("valid_loss", None),
        spreads=spreads,
        missed=columns["target_step"].count(None) - diverged if goal.target else 0,
        **{name: mean_of(values) for name, values in columns.items()},
    )


def rank_points(results: Sequence[Result], goal: Goal) -> list[Point]:
    """Best first: by the fewest seeds with no score, then by the score, the metric and the loss."""
    groups = collections.defaultdict(list)
    for result in results:
        groups[result.arm, repr(sorted(result.point.items()))].append(result)

    def standing(point: Point, rows: list[Result]) -> list[float]:
        metric = goal.without_target
        steps = mean_of([row.target_step for row in rows if row.target_step])
        means = [(1, steps), (metric.sign, metric.mean(point)), (1, point.valid_loss)]
        failures = [point.diverged + point.missed, point.diverged]
        return [*failures, *(math.inf if mean is None else sign * mean for sign, mean in means)]

    pairs = [(point_of(rows, goal), rows) for rows in groups.values()]
    return [point for point, _ in sorted(pairs, key=lambda pair: standing(*pair))]


def study_of(folder: Path, arms: Sequence[Candidate], results: list[Result], goal: Goal) -> Study:
    """The rows and their ranked points. The caller adds its verdict and its notes."""
    return Study(
        path=str(folder),
        unit=goal.loss_unit,
        varied=varied_keys(arms),
        results=results,
        points=rank_points([row for row in results if row.phase in ("sweep", "tune")], goal),
        comparison=None,
        notes=[],
        runs=len(results),
        trained=0,
        metric=goal.metric,
        target=goal.target,
    )


def as_csv(study: Study) -> str:
    def cell(value: Value) -> Value:
        if isinstance(value, tuple):
            value = ",".join(value)
        if isinstance(value, bool):
            return str(value).lower()
        return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA) else value

    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(study.columns)
    writer.writerows(map(cell, row) for row in study.rows())
    return text.getvalue()


def write_study(study: Study, design: Design, source: Source) -> None:
    if not hosts.is_leader():
        return
    path = Path(study.path)
    path.mkdir(exist_ok=True)
    # The user's own file may be the one in this directory.
    if not (
        isinstance(source, str | Path) and Path(source).resolve() == (path / "study.toml").resolve()
    ):
        write_whole(path / "study.toml", msgspec.toml.encode(design))
    write_whole(path / "results.csv", as_csv(study))
    write_whole(path / RESULTS, msgspec.json.encode(msgspec.structs.replace(study, path="")))
