"""Every arm × point × seed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxgpt.accel import hosts
from jaxgpt.accel.memory import check_fits
from jaxgpt.config import Settings
from jaxgpt.runs.directory import PLACEMENT
from jaxgpt.storage.files import fresh_directory
from jaxgpt.studies.design import Candidate, candidates, check_count, read_design
from jaxgpt.studies.directory import StudyDirectory
from jaxgpt.studies.jobs import Job, JobMaker, text_digest
from jaxgpt.studies.plan import extend_plan, run_bytes
from jaxgpt.studies.results import Phase, Result, Study
from jaxgpt.studies.summary import describe_points, rank_points, unit_of, varied_keys, write_study

Source = str | Path | Settings | None


class Preview(NamedTuple):
    """What a study would do."""

    runs: list[dict[str, Any]]
    """Each with `phase`, `arm`, `seed`, the values of its point, and whether it is `done`."""
    to_train: int
    cohorts: int
    compilations: int
    later: int = 0
    """Confirmation runs, whose settings the tuning decides."""


def locate(study: Source, out: str | Path | None, create: bool = True) -> Path:
    """A study file has one place of its own, so that repeating the command goes on with it."""
    if out:
        return Path(out)
    if isinstance(study, str | Path):
        return Path("studies") / Path(study).stem
    hosts.need_out()
    return fresh_directory(Path("studies"), "study") if create else Path("studies")


def all_jobs(
    maker: JobMaker, phase: Phase, arms: Sequence[Candidate], seeds: list[int]
) -> list[Job]:
    """Every problem with the study's settings or data shows here, before anything is written."""
    check_count(sum(len(arm.points) for arm in arms) * len(seeds))
    jobs = [job for arm in arms for job in maker.jobs(phase, arm, arm.points, seeds)]
    check_fits(max(map(run_bytes, {job.structure: job for job in jobs}.values())))
    return jobs


def preview(path: Path, jobs: Sequence[Job]) -> Preview:
    directory = StudyDirectory(path)
    plan = extend_plan(directory.stored_plan(), jobs, directory.capacity)
    cohorts = [folder.cohort for folder, _ in directory.needed(plan, jobs) if not folder.finished]
    waiting = {member.run for cohort in cohorts for member in cohort.members}
    runs = [
        {
            "phase": j.phase,
            "arm": j.arm,
            "seed": j.config.seed,
            **j.point,
            "done": j.run not in waiting,
        }
        for j in jobs
    ]
    return Preview(runs, len(waiting), len(cohorts), len({cohort.program() for cohort in cohorts}))


def caveats(results: Sequence[Result]) -> list[str]:
    notes = []
    if diverged := sum(result.status == "diverged" for result in results):
        notes.append(
            f"{diverged} of {len(results)} runs diverged; a diverged seed rules its point out."
        )
    if idle := [key for key in results[0].point if key.startswith(("sample.", *PLACEMENT))]:
        notes.append(
            f"Runs that differ only in {', '.join(idle)} are one run, with one time; to time "
            "such settings, use train."
        )
    return notes


def preview_sweep(study: Source = None, out: str | Path | None = None, **design: Any) -> Preview:
    """The runs and compilations of `sweep`, with nothing trained or written."""
    plan = read_design(study, design)
    jobs = all_jobs(JobMaker(), "sweep", candidates(plan), plan.seed_list(1))
    return preview(locate(study, out, create=False), jobs)


def run_sweep(study: Source, out: str | Path | None, quiet: bool, more: Settings) -> Study:
    design = read_design(study, more)
    arms = candidates(design)
    jobs = all_jobs(JobMaker(), "sweep", arms, design.seed_list(1))
    directory = StudyDirectory(locate(study, out), quiet)
    with directory.open():
        results = describe_points(directory.results(jobs), arms)
        unit, notes = unit_of(jobs), caveats(results)
        directory.looked_before(results)
        datasets = {job.dataset for job in jobs}
        if not all(dataset.valid.targets for dataset in datasets):
            notes.append("The validation split is empty, so there is no validation loss.")
        if len(datasets) > 1 and len({text_digest(d, d.valid) for d in datasets}) > 1:
            notes.append(
                "These runs are scored on different validation text, so rank them with care."
            )
        points = rank_points(results, unit)
        found = Study(
            str(directory.path),
            unit,
            varied_keys(arms),
            results,
            points,
            None,
            notes,
            len(results),
            directory.trained,
        )
        if hosts.is_leader():
            write_study(found, design, study)
    return found
