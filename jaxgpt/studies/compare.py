"""Tune each arm on the same budget, then confirm the winners on fresh, paired seeds."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxgpt.accel import hosts
from jaxgpt.config import Settings
from jaxgpt.errors import UserError
from jaxgpt.studies.design import Candidate, Design, candidates, read_design
from jaxgpt.studies.directory import StudyDirectory
from jaxgpt.studies.extension import equal_shares, next_points
from jaxgpt.studies.jobs import Job, JobMaker, text_digest
from jaxgpt.studies.results import Arm, Comparison, Result, Study, Unit
from jaxgpt.studies.statistics import judge
from jaxgpt.studies.summary import describe_points, rank_points, unit_of, varied_keys, write_study
from jaxgpt.studies.sweep import Preview, Source, all_jobs, caveats, locate, preview

SEEDS = 10
# Above every confirmation seed.
FIRST_TUNING_SEED = 2**31
SCOPE = "The intervals cover seed noise, given this test set and these tuned values."
EXPLORATORY = (
    "This result is exploratory: seeds were added, or the study changed, after a look at these "
    "seeds, so the p values are too hopeful. To confirm it, set first_seed past the seeds used."
)

Winners = dict[str, dict[str, Any]]


def tuning_seeds(design: Design) -> list[int]:
    return [FIRST_TUNING_SEED + seed for seed in range(design.tune_seeds)]


def first_jobs(design: Design, arms: Sequence[Candidate], maker: JobMaker) -> list[Job]:
    """The tuning jobs; with nothing to tune, the confirmation jobs."""
    if len(arms) < 2:
        raise UserError("a comparison needs two arms or more; add [arms.NAME] tables, or use sweep")
    budgets = {arm.name: len(arm.points) for arm in arms}
    if len(set(budgets.values())) > 1:
        sizes = ", ".join(f"{name} has {count}" for name, count in budgets.items())
        raise UserError(
            f"every arm must get the same number of tuning points, but {sizes}; "
            "match their ranges (equal points count once)"
        )
    if len(arms[0].points) > 1:
        jobs = all_jobs(maker, "tune", arms, tuning_seeds(design))
    else:
        jobs = all_jobs(maker, "confirm", arms, design.seed_list(SEEDS))
    datasets = {job.dataset for job in jobs}
    if not all(dataset.test.targets for dataset in datasets):
        raise UserError("a comparison needs a test split, and there is none; raise data.test")
    if jobs[0].phase == "tune" and not all(dataset.valid.targets for dataset in datasets):
        raise UserError("tuning needs a validation split, and there is none; raise data.valid")
    if len({dataset.tokenizer.kind == "word" for dataset in datasets}) > 1:
        raise UserError(
            "the word tokenizer drops spaces, so it cannot be compared with another; use bpe"
        )
    if len(datasets) > 1 and len({text_digest(d, d.test) for d in datasets}) > 1:
        raise UserError(
            "the arms would be scored on different test text; give them the same data.path, "
            "data.mode, data.valid and data.test"
        )
    return jobs


def tune(
    design: Design,
    arms: Sequence[Candidate],
    maker: JobMaker,
    directory: StudyDirectory,
    unit: Unit,
) -> tuple[Winners, list[Result], list[str]]:
    """Each arm's best point, if it has one that never diverged; the tuning runs; and notes."""
    results: list[Result] = []
    notes: list[str] = []
    extended: dict[str, None] = {}
    added, seeds = 0, tuning_seeds(design)
    fresh = [arm.points for arm in arms]
    for extensions in range(design.extensions + 1):
        pairs = zip(arms, fresh, strict=True)
        results += directory.results(
            [j for arm, new in pairs for j in maker.jobs("tune", arm, new, seeds)]
        )
        ranked = rank_points(results, unit)
        winners = {p.arm: p.point for p in reversed(ranked) if p.valid_loss is not None}
        arms = [arm for arm in arms if arm.name in winners]
        options = [
            next_points(arm, [p.point for p in ranked if p.arm == arm.name], winners[arm.name])
            for arm in arms
        ]
        edges = [
            f"{key} of {arm.name}" for arm, o in zip(arms, options, strict=True) for key in o.beyond
        ]
        fresh = equal_shares(options)
        if extensions == design.extensions or not any(fresh):
            break
        extended |= dict.fromkeys(edges)
        added += len(fresh[0])
    if added:
        notes.append(
            f"The grid was extended where a best value lay on its edge ({', '.join(extended)}): "
            f"every arm got {added} more point{'s' * (added > 1)}."
        )
    if edges:
        notes.append(f"A best value is still on the edge ({', '.join(edges)}); widen the grid.")
    return winners, results, notes


def confirmed_arm(name: str, results: Sequence[Result], unit: Unit) -> Arm:
    own = [result for result in results if result.arm == name]
    rows = [result for result in own if result.phase == "confirm"]
    tuning_runs = len(own) - len(rows)
    if not rows:
        return Arm(name, {}, [], None, own[0].parameters, 0, 0.0, tuning_runs)
    values = [r.test_score(unit) for r in rows]
    mean = None if None in values else statistics.fmean(v for v in values if v is not None)
    tokens = round(statistics.fmean(row.tokens for row in rows))
    seconds = statistics.fmean(row.seconds for row in rows)
    return Arm(name, rows[0].point, values, mean, rows[0].parameters, tokens, seconds, tuning_runs)


def preview_compare(study: Source = None, out: str | Path | None = None, **design: Any) -> Preview:
    """The first runs and compilations of `compare`, with nothing trained or written."""
    plan = read_design(study, design)
    arms = candidates(plan)
    jobs = first_jobs(plan, arms, JobMaker())
    later = len(arms) * len(plan.seed_list(SEEDS)) if jobs[0].phase == "tune" else 0
    return preview(locate(study, out, create=False), jobs)._replace(later=later)


def run_compare(study: Source, out: str | Path | None, quiet: bool, more: Settings) -> Study:
    design, maker = read_design(study, more), JobMaker()
    arms, seeds = candidates(design), design.seed_list(SEEDS)
    jobs = first_jobs(design, arms, maker)
    unit, directory = unit_of(jobs), StudyDirectory(locate(study, out), quiet)
    with directory.open():
        if jobs[0].phase == "tune":
            winners, tuning, notes = tune(design, arms, maker, directory, unit)
            chosen = [arm for arm in arms if arm.name in winners]
            jobs = [
                j for arm in chosen for j in maker.jobs("confirm", arm, [winners[arm.name]], seeds)
            ]
        else:
            tuning, notes = [], []
        confirmed = directory.results(jobs)
        exploratory = directory.looked_before(confirmed)
        results = describe_points(tuning + confirmed, arms)
        baseline, *others = scored = [confirmed_arm(arm.name, results, unit) for arm in arms]
        differences = judge(baseline.values, {arm.name: arm.values for arm in others})
        found = Study(
            path=str(directory.path),
            unit=unit,
            varied=varied_keys(arms),
            results=results,
            points=rank_points(results[: len(tuning)], unit),
            comparison=Comparison(
                [arms[0].config.seed + seed for seed in seeds], scored, differences, exploratory
            ),
            notes=[*[EXPLORATORY] * exploratory, SCOPE, *notes, *caveats(results)],
            runs=len(results),
            trained=directory.trained,
        )
        if hosts.is_leader():
            write_study(found, design, study)
    return found
