"""Every arm × point × seed."""

import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from jaxgpt.accel.memory import check_fits
from jaxgpt.config import Config, Settings, flatten, override
from jaxgpt.data.tasks.table import TASKS
from jaxgpt.errors import UserError
from jaxgpt.runs.directory import PLACEMENT
from jaxgpt.studies.candidates import Candidate
from jaxgpt.studies.design import Design, check_count, read_design
from jaxgpt.studies.directory import StudyDirectory
from jaxgpt.studies.fairness import (
    depends_on_tokenizer,
    goal_of,
    same_evaluations,
    same_validation_text,
)
from jaxgpt.studies.goal import Goal
from jaxgpt.studies.jobs import Job, JobMaker, check_options
from jaxgpt.studies.location import Source, arms_of, claim, is_of_format_1, locate
from jaxgpt.studies.looks import record_look
from jaxgpt.studies.plan import run_bytes
from jaxgpt.studies.results import Confirmation, Phase, Result, Study, Values
from jaxgpt.studies.search import (
    COHORT,
    check_searchable,
    next_round,
    run_searches,
    search_notes,
    searches,
    steady_size,
)
from jaxgpt.studies.summary import (
    describe_points,
    mean_of,
    point_of,
    study_of,
    write_study,
)

# Above the seeds of every sweep, tuning and comparison.
FIRST_FRESH_SEED = 2**31 + 2**30


class Preview(NamedTuple):
    """What a study would do."""

    runs: list[Values]
    """Each with `phase`, `arm`, `seed`, the values of its point, and whether it is `done`."""
    to_train: int
    cohorts: int
    compilations: int
    later: int = 0
    """Confirmation runs, whose settings the tuning decides."""
    budget: int | None = None
    """Of an adaptive search, of which `runs` are only the first round."""


def read_study(
    study: Source, out: str | Path | None, more: Settings
) -> tuple[Design, list[Candidate], JobMaker]:
    design = read_design(study, more)
    arms = arms_of(study, out, design)
    return design, arms, JobMaker(design, is_of_format_1(locate(study, out, arms, create=False)))


def all_jobs(
    maker: JobMaker, phase: Phase, arms: Sequence[Candidate], seeds: list[int]
) -> list[Job]:
    """Every problem with the study's settings or data shows here, before anything is written."""
    check_count(sum(len(arm.points) for arm in arms) * len(seeds))
    jobs = [job for arm in arms for job in maker.jobs(phase, arm, arm.points, seeds)]
    structures = {job.structure: job for job in jobs}.values()
    check_fits(max(run_bytes(job.resolved, job.dataset) for job in structures))
    check_options(arms, jobs)
    check_distinct(jobs)
    if phase == "sweep":
        check_test_options(jobs)
    goal_of(jobs)
    if maker.design.adaptive:
        check_searchable(maker.design, jobs, len(seeds))
    return jobs


def check_distinct(jobs: Sequence[Job]) -> None:
    """Jobs that compute the same are one run, whose time would be reported for all of them."""
    first: dict[str, Job] = {}
    for job in jobs:
        if (twin := first.setdefault(job.run, job)).config != job.config:
            own, other = flatten(job.config), flatten(twin.config)
            idle = [k for k in own if k.startswith(("sample.", *PLACEMENT)) and own[k] != other[k]]
            if idle:
                raise UserError(
                    f"some runs differ only in {', '.join(idle)}, which a study does not measure; "
                    "give it one value, and compare such settings with train"
                )


def check_test_options(jobs: Sequence[Job]) -> None:
    """A sweep scores no test, so such runs would show one validation score for every setting."""
    first: dict[Config, Config] = {}
    for config in (job.config for job in jobs if job.config.data.task):
        own = TASKS[config.data.task].options
        tests = [name for name in own if name.startswith("test_") and name[5:] in own]
        twin = first.setdefault(override(config, options=dict.fromkeys(tests, 0)), config)
        for name in tests:
            if config.options.get(name) != twin.options.get(name):
                raise UserError(
                    f"some runs differ only in options.{name}, and a sweep does not score the "
                    f"test; vary options.valid_{name[5:]}, or give eval --options.{name[5:]}"
                )


def directory_for(
    path: Path, design: Design, jobs: Sequence[Job], quiet: bool = False
) -> StudyDirectory:
    return StudyDirectory(path, quiet, steady_size(jobs) if design.adaptive else 0)


def preview(directory: StudyDirectory, design: Design, jobs: Sequence[Job], later: int) -> Preview:
    plan = [cohort for cohort in directory.plan_for(jobs) if not cohort.stale]
    cohorts = [folder.cohort for folder in directory.folders(plan, jobs) if not folder.finished]
    waiting = {member.job for cohort in cohorts for member in cohort.members}
    runs: list[Values] = [
        {
            "phase": j.phase,
            "arm": j.arm,
            "seed": j.config.seed,
            **j.point,
            "done": j.run not in waiting,
        }
        for j in jobs
    ]
    programs = {cohort.program() for cohort in cohorts}
    return Preview(runs, len(waiting), len(cohorts), len(programs), later, design.budget)


def common_notes(results: Sequence[Result], goal: Goal, directory: Path, folder: Path) -> list[str]:
    notes = goal.notes()
    if diverged := sum(result.status == "diverged" for result in results):
        notes.append(f"{diverged} of {len(results)} runs diverged, and count as the worst.")
    if goal.target and (missed := sum(r.status == "ok" and not r.target_step for r in results)):
        notes.append(f"{missed} of {len(results)} runs ended before they reached the target.")
    if folder != directory:
        notes.append(
            f"The study directory already held other results, so these are in its folder "
            f"{folder.name}."
        )
    return notes


def start_notes(arms: Sequence[Candidate]) -> list[str]:
    notes = []
    for init in dict.fromkeys(arm.init for arm in arms if arm.init):
        names = [arm.name for arm in arms if arm.init == init]
        whose = "All runs" if len(names) == len(arms) else f"The runs of {', '.join(names)}"
        notes.append(f"{whose} start from {init}, so their seeds vary only batches and dropout.")
    return notes


def fresh_seeds(design: Design) -> list[int]:
    """On which a sweep confirms its best point."""
    count = COHORT * design.adaptive if design.confirm_seeds is None else design.confirm_seeds
    return [FIRST_FRESH_SEED + design.first_seed + seed for seed in range(count)]


def why_unranked(jobs: Sequence[Job]) -> str | None:
    """Why no point can be called best, if so."""
    if not same_validation_text(jobs):
        return "These runs are scored on different validation text, so none is best."
    if depends_on_tokenizer(goal := goal_of(jobs)):
        return f"The {goal.metric} is per token and tokenizers differ, so none is best."
    return None


def confirmation(rows: Sequence[Result], goal: Goal) -> Confirmation:
    scores = [None if goal.target else goal.score(row, "test") for row in rows]
    known = [score for score in scores if score is not None]
    spread = statistics.stdev(known) if len(known) == len(rows) > 1 else None
    return Confirmation(point_of(rows, goal), mean_of(scores), spread)


def preview_sweep(study: Source = None, out: str | Path | None = None, **design: Any) -> Preview:
    """The runs and compilations of `sweep`, with nothing trained or written."""
    plan, arms, maker = read_study(study, out, design)
    jobs = all_jobs(maker, "sweep", arms, seeds := plan.seed_list(1))
    directory = directory_for(locate(study, out, arms, create=False), plan, jobs)
    if plan.adaptive:
        jobs = next_round(searches(maker, arms, "sweep", seeds, goal_of(jobs)))
    return preview(directory, plan, jobs, len(fresh_seeds(plan)))


def run_sweep(study: Source, out: str | Path | None, quiet: bool, more: Settings) -> Study:
    design, arms, maker = read_study(study, out, more)
    jobs = all_jobs(maker, "sweep", arms, seeds := design.seed_list(1))
    goal, directory = goal_of(jobs), directory_for(locate(study, out, arms), design, jobs, quiet)
    with directory.open():
        folder, notes = claim(directory.path, study, "sweep", design), start_notes(arms)
        if design.adaptive:
            rows = run_searches(every := searches(maker, arms, "sweep", seeds, goal), directory)
            notes += search_notes(every)
        else:
            rows = directory.results(jobs)
        results = describe_points(rows, arms)
        record_look(directory.path, results)
        if not all(job.dataset.valid.targets for job in jobs):
            notes.append("The validation split is empty, so there is no validation loss.")
        if unranked := why_unranked(jobs):
            notes.append(unranked)
        if goal.target and not same_evaluations(jobs):
            notes.append("Runs that are evaluated more often are seen to reach the target sooner.")
        found = replace(study_of(folder, arms, results, goal), comparable=not unranked)
        if (fresh := fresh_seeds(design)) and (best := found.best):
            own = (r.arm == best.arm and r.point == best.point for r in results)
            row, arm = next(itertools.compress(rows, own)), {a.name: a for a in arms}[best.arm]
            again = directory.results(list(maker.jobs("confirm", arm, [row.point], fresh)))
            again = describe_points(again, arms)
            found = replace(found, results=results + again, confirmation=confirmation(again, goal))
        notes = common_notes(found.results, goal, directory.path, folder) + notes
        found = replace(found, notes=notes, runs=len(found.results), trained=directory.trained)
        write_study(found, design, study)
    return found
