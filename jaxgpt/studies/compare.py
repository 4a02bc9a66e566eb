"""Tune each arm on the same budget, then confirm the winners on fresh, paired seeds."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from jaxgpt.config import Settings
from jaxgpt.errors import UserError
from jaxgpt.studies.candidates import Candidate
from jaxgpt.studies.design import Design
from jaxgpt.studies.directory import StudyDirectory
from jaxgpt.studies.extension import equal_shares, next_points
from jaxgpt.studies.fairness import check_decidable, goal_of, same_validation_text, unequal_steps
from jaxgpt.studies.goal import Goal
from jaxgpt.studies.jobs import Job, JobMaker, text_digest
from jaxgpt.studies.location import Source, claim, locate
from jaxgpt.studies.looks import record_look
from jaxgpt.studies.results import Arm, Comparison, Difference, Result, Study, Values
from jaxgpt.studies.search import next_round, run_searches, search_notes, searches
from jaxgpt.studies.statistics import judge, unequal_training
from jaxgpt.studies.summary import describe_points, mean_of, rank_points, study_of, write_study
from jaxgpt.studies.sweep import (
    Preview,
    all_jobs,
    common_notes,
    directory_for,
    preview,
    read_study,
    start_notes,
)

SEEDS = 10
# Above every confirmation seed.
FIRST_TUNING_SEED = 2**31
SCOPE = "The intervals cover seed noise, given this test set and these tuned values."
TARGET_SCOPE = SCOPE.replace("test set", "validation set")
EXPLORATORY = (
    "This result is exploratory: seeds were added, or the study changed, after a look at these "
    "seeds, so the p values are too hopeful. To confirm it, set first_seed past the seeds used."
)


class Tuning(NamedTuple):
    winners: dict[str, Values]
    """Each arm's best point."""
    results: list[Result]
    notes: list[str]
    edges: dict[str, list[str]]
    """For each arm with a point that never diverged, the keys whose best value is on an edge."""
    space: str = "grid"

    def doubts(self, arm: str, owner: str) -> list[str]:
        """Clauses for a verdict, if the arm may not be at its best."""
        if arm not in self.edges:
            return [f"every tuning point of {owner} had a diverged run"]
        keys = " and ".join(self.edges[arm])
        return [f"the best {keys} of {owner} is on the edge of its {self.space}"] if keys else []


def tuning_seeds(design: Design) -> list[int]:
    # A search learns more from three points than from three seeds of one.
    count = design.tune_seeds or (1 if design.adaptive else 3)
    return [FIRST_TUNING_SEED + seed for seed in range(count)]


def first_jobs(design: Design, arms: Sequence[Candidate], maker: JobMaker) -> list[Job]:
    """The tuning jobs; with nothing to tune, the confirmation jobs."""
    if len(arms) < 2:
        raise UserError("a comparison needs two arms or more; add [arms.NAME] tables, or use sweep")
    budgets = {arm.name: arm.budget for arm in arms}
    if len(set(budgets.values())) > 1:
        sizes = ", ".join(f"{name} has {count}" for name, count in budgets.items())
        raise UserError(
            f"every arm must get the same number of tuning points, but {sizes}; "
            "match their ranges (equal points count once)"
        )
    if design.adaptive or arms[0].budget > 1:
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
            "data.mode, data.split, data.valid and data.test, or a task's options.test_NAME"
        )
    for arm in arms:
        if not same_validation_text(job for job in jobs if job.arm == arm.name):
            raise UserError(
                f"the points of {arm.name} would be tuned on different validation text; "
                "take the data keys out of its grid"
            )
    check_decidable(jobs)
    return jobs


def tune(
    arms: Sequence[Candidate], maker: JobMaker, directory: StudyDirectory, goal: Goal
) -> Tuning:
    """Find each arm's best point.

    Where every point has a diverged run, it is the one with the fewest. That may be bad luck, so
    only the confirmation seeds can tell against the arm.
    """
    design = maker.design
    results: list[Result] = []
    notes = [
        f"The arm {arm.name} lacks an option that is varied, so its {arm.budget} tuning points "
        f"came to {len(arm.points)}."
        for arm in arms
        if len(arm.points) < arm.budget
    ]
    extended: dict[str, None] = {}
    added, seeds = {arm.name: 0 for arm in arms}, tuning_seeds(design)
    fresh = [arm.points for arm in arms]
    for extensions in range(design.extensions + 1):
        pairs = zip(arms, fresh, strict=True)
        results += directory.results(
            [j for arm, new in pairs for j in maker.jobs("tune", arm, new, seeds)]
        )
        ranked = rank_points(results, goal)
        winners = {p.arm: p.point for p in reversed(ranked)}
        working = {p.arm for p in ranked if not p.diverged}
        arms = [arm for arm in arms if arm.name in working and len(arm.points) > 1]
        options = [
            next_points(arm, [p.point for p in ranked if p.arm == arm.name], winners[arm.name])
            for arm in arms
        ]
        edges: dict[str, list[str]] = {name: [] for name in winners if name in working}
        edges |= {arm.name: list(o.beyond) for arm, o in zip(arms, options, strict=True)}
        fresh = equal_shares(options)
        if extensions == design.extensions or not any(fresh):
            break
        extended |= dict.fromkeys(f"{key} of {arm.name}" for arm in arms for key in edges[arm.name])
        added |= {a.name: added[a.name] + len(new) for a, new in zip(arms, fresh, strict=True)}
    if extended:
        notes.append(extension_note(list(extended), added))
    return Tuning(winners, results, notes, edges)


def extension_note(edges: list[str], added: dict[str, int]) -> str:
    """An arm gets no more points if it has nothing to tune, or diverged at every point."""
    points = max(added.values())
    left_out = [name for name, count in added.items() if not count]
    which = " and ".join(name for name in added if added[name]) if left_out else "every arm"
    return (
        f"The grid was extended where a best value lay on its edge ({', '.join(edges)}): "
        f"{which} got {points} more point{'s' * (points > 1)}"
        + f", and {' and '.join(left_out)} got none" * bool(left_out)
        + "."
    )


def tune_adaptively(
    arms: Sequence[Candidate], maker: JobMaker, directory: StudyDirectory, goal: Goal
) -> Tuning:
    every = searches(maker, arms, "tune", tuning_seeds(maker.design), goal)
    results = run_searches(every, directory)
    tuning = Tuning({}, results, search_notes(every), {}, "range")
    for search in every:
        good, failed = search.ranked("tune")
        tuning.winners[search.arm.name] = [*good, *failed][0]
        if good:
            tuning.edges[search.arm.name] = search.edges(good[0])
    return tuning


def confirmed_arm(job: Job, results: Sequence[Result], goal: Goal) -> Arm:
    """`job` is any of the arm's confirmation jobs."""
    own = [result for result in results if result.arm == job.arm]
    rows = [result for result in own if result.phase == "confirm"]
    values = [goal.score(r, "test") for r in rows]
    mean = mean_of(values)
    whole = [row for row in rows if row.status != "diverged"] or rows
    tokens = round(statistics.fmean(row.tokens for row in whole))
    seconds = statistics.fmean(row.seconds for row in whole)
    train, size = job.dataset.train, None
    if goal.loss_unit == "bits per byte" and math.isfinite(train.bytes):
        size = round(tokens * train.bytes / train.targets)
    tuning_runs = len(own) - len(rows)
    return Arm(
        job.arm,
        rows[0].point,
        values,
        mean,
        job.parameters,
        tokens,
        seconds,
        tuning_runs,
        size,
        test_accuracy=mean_of([row.test_accuracy for row in rows]),
        test_exact_match=mean_of([row.test_exact_match for row in rows]),
    )


def verdicts(
    arms: Sequence[Arm], tuning: Tuning, goal: Goal, jobs: Sequence[Job], margin: float | None
) -> list[Difference]:
    """Each reason also names whatever else, besides its settings, may explain a difference."""
    baseline, *others = arms
    found = judge(baseline.values, {arm.name: arm.values for arm in others}, goal, margin)
    trains = {job.arm: job.config.train for job in jobs}
    for index, arm in enumerate(others):
        clauses = [
            found[index].reason,
            *(
                unequal_steps(trains[baseline.name], trains[arm.name])
                if goal.target
                else unequal_training(baseline, arm)
            ),
            *tuning.doubts(arm.name, "this arm"),
            *tuning.doubts(baseline.name, "the baseline"),
        ]
        found[index] = replace(found[index], reason="; ".join(clauses))
    return found


def preview_compare(study: Source = None, out: str | Path | None = None, **design: Any) -> Preview:
    """The first runs and compilations of `compare`, with nothing trained or written."""
    plan, arms, maker = read_study(study, out, design)
    jobs = first_jobs(plan, arms, maker)
    directory = directory_for(locate(study, out, arms, create=False), plan, jobs)
    if plan.adaptive:
        jobs = next_round(searches(maker, arms, "tune", tuning_seeds(plan), goal_of(jobs)))
    later = len(arms) * len(plan.seed_list(SEEDS)) if jobs[0].phase != "confirm" else 0
    return preview(directory, plan, jobs, later)


def run_compare(study: Source, out: str | Path | None, quiet: bool, more: Settings) -> Study:
    design, arms, maker = read_study(study, out, more)
    jobs, seeds = first_jobs(design, arms, maker), design.seed_list(SEEDS)
    goal, directory = goal_of(jobs), directory_for(locate(study, out, arms), design, jobs, quiet)
    with directory.open():
        folder = claim(directory.path, study, "compare", design)
        if jobs[0].phase == "tune":
            tuning = (tune_adaptively if design.adaptive else tune)(arms, maker, directory, goal)
            jobs = [
                j for a in arms for j in maker.jobs("confirm", a, [tuning.winners[a.name]], seeds)
            ]
        else:
            tuning = Tuning({}, [], [], {arm.name: [] for arm in arms})
        confirmed = directory.results(jobs)
        exploratory = record_look(directory.path, confirmed, baseline=arms[0].name)
        results = describe_points(tuning.results + confirmed, arms)
        scored = [confirmed_arm(job, results, goal) for job in {j.arm: j for j in jobs}.values()]
        test = jobs[0].dataset.test
        comparison = Comparison(
            seeds=[arms[0].config.seed + seed for seed in seeds],
            arms=scored,
            differences=verdicts(scored, tuning, goal, jobs, design.margin),
            exploratory=exploratory,
            test_tokens=test.targets,
            test_bytes=round(test.bytes) if math.isfinite(test.bytes) else None,
            test_documents=None if test.boundaries is None else len(test.boundaries) - 1,
            margin=design.margin,
        )
        notes = [
            *[EXPLORATORY] * exploratory,
            TARGET_SCOPE if goal.target else SCOPE,
            *start_notes(arms),
            *tuning.notes,
            *common_notes(results, goal, directory.path, folder),
        ]
        found = study_of(folder, arms, results, goal)
        found = replace(found, comparison=comparison, notes=notes, trained=directory.trained)
        write_study(found, design, study)
    return found
