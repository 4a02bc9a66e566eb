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

from jaxgpt.config import override
from jaxgpt.engine.progress import Progress
from jaxgpt.storage.files import write_whole
from jaxgpt.studies.design import Candidate, Design, settings_in_use
from jaxgpt.studies.jobs import Job
from jaxgpt.studies.location import Source
from jaxgpt.studies.plan import Cohort
from jaxgpt.studies.results import RESULTS, Point, Result, Study, Unit, Value, Values

# No times: those are in results.json, and without them equal studies give equal files.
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
)
# A spreadsheet would run text that starts with one of these.
FORMULA = ("=", "+", "-", "@", "\t", "\r")


def result_of(
    job: Job, cohort: Cohort, member: int, progress: Progress, test: float | None
) -> Result:
    ok = progress.diverged_at is None and (test is None or math.isfinite(test))
    valid, test = (progress.valid_loss, test) if ok else (None, None)
    return Result(
        run=cohort.members[member].run,
        phase=job.phase,
        arm=job.arm,
        seed=job.config.seed,
        point=job.point,
        status="ok" if ok else "diverged",
        train_loss=progress.train_loss if ok else None,
        valid_loss=valid,
        valid_bits_per_byte=job.dataset.valid.bits_per_byte(valid),
        test_loss=test,
        test_bits_per_byte=job.dataset.test.bits_per_byte(test),
        parameters=job.parameters,
        tokens=progress.tokens,
        seconds=progress.seconds,
        cohort=cohort.name,
        member=member,
    )


def unit_of(jobs: Sequence[Job]) -> Unit:
    """A loss per token means something else under each tokenizer."""
    first, *others = (dataset.tokenizer.describe() for dataset in {job.dataset for job in jobs})
    return "nats per token" if all(other == first for other in others) else "bits per byte"


def varied_keys(arms: Sequence[Candidate]) -> list[str]:
    named = [key for arm in arms for keys in (*arm.points, arm.own) for key in keys]
    return [key for key in dict.fromkeys(named) if key != "seed"]


def describe_points(results: Sequence[Result], arms: Sequence[Candidate]) -> list[Result]:
    """Give each row's point the value of every varied key, also those that its arm leaves alone."""
    keys, configs = varied_keys(arms), {arm.name: arm.config for arm in arms}

    @functools.cache
    def settings(arm: str, point: tuple[tuple[str, Value], ...]) -> Values:
        own = settings_in_use(override(configs[arm], dict(point)))
        return {key: own.get(key) for key in keys}

    return [
        msgspec.structs.replace(r, point=settings(r.arm, tuple(r.point.items())) | r.point)
        for r in results
    ]


def rank_points(results: Sequence[Result], unit: Unit) -> list[Point]:
    """Best first. Points with a diverged seed have no loss, and come last."""
    groups = collections.defaultdict(list)
    for result in results:
        groups[result.arm, repr(sorted(result.point.items()))].append(result)
    points = []
    for rows in groups.values():
        scores = [r.valid_score(unit) for r in rows]
        values = [score for score in scores if score is not None]
        whole = len(values) == len(rows)
        mean = statistics.fmean(values) if whole else None
        spread = statistics.stdev(values) if whole and len(rows) > 1 else None
        diverged = sum(row.status == "diverged" for row in rows)
        points.append(Point(rows[0].arm, rows[0].point, len(rows), diverged, mean, spread))
    return sorted(
        points, key=lambda p: (p.diverged, math.inf if p.valid_loss is None else p.valid_loss)
    )


def as_csv(study: Study) -> str:
    def cell(value: Value) -> Value:
        if isinstance(value, tuple):
            value = ",".join(value)
        if isinstance(value, bool):
            return str(value).lower()
        return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA) else value

    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["phase", "arm", "seed", *study.varied, *FIGURES])
    for r in study.results:
        point, values = map(r.point.get, study.varied), (getattr(r, name) for name in FIGURES)
        writer.writerow(map(cell, [r.phase, r.arm, r.seed, *point, *values]))
    return text.getvalue()


def write_study(study: Study, design: Design, source: Source) -> None:
    path = Path(study.path)
    path.mkdir(exist_ok=True)
    # The user's own file may be the one in this directory.
    if not (
        isinstance(source, str | Path) and Path(source).resolve() == (path / "study.toml").resolve()
    ):
        write_whole(path / "study.toml", msgspec.toml.encode(design))
    write_whole(path / "results.csv", as_csv(study))
    write_whole(path / RESULTS, msgspec.json.encode(msgspec.structs.replace(study, path="")))
