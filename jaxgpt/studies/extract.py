"""One member of a study as an ordinary run directory."""

import logging
from collections.abc import Iterator
from pathlib import Path

import jax
from numpy.typing import NDArray

from jaxgpt.config import override
from jaxgpt.data.load import load_dataset
from jaxgpt.engine.budget import step_flops
from jaxgpt.engine.progress import Stretch
from jaxgpt.engine.replay import Rehearsals
from jaxgpt.errors import UserError
from jaxgpt.parts import resolved
from jaxgpt.runs.directory import read_manifest, read_tokenizer
from jaxgpt.runs.history import MetricsFile
from jaxgpt.runs.own_data import keep_data
from jaxgpt.runs.run import Run
from jaxgpt.runs.store import store_run
from jaxgpt.storage.arrays import read_arrays
from jaxgpt.studies.answer import ranked_arms
from jaxgpt.studies.cohort import CohortFolder
from jaxgpt.studies.curves import is_validation
from jaxgpt.studies.goal import Goal
from jaxgpt.studies.location import MARKER, TOP, read_sources
from jaxgpt.studies.plan import read_plan
from jaxgpt.studies.results import RESULTS, Arm, Comparison, load_study, study_directory

log = logging.getLogger("jaxgpt")


def best_arm(comparison: Comparison, goal: Goal) -> Arm | None:
    """None if no run has a score."""
    return next((arm for arm in ranked_arms(comparison, goal) if set(arm.values) - {None}), None)


def deciding_folder(path: Path) -> Path:
    """A study file's comparison outranks its sweep, whichever came first."""
    folders = read_sources(path).folders
    for name, owner in folders.items():
        own = TOP in folders and owner.same_file(folders[TOP])
        if own and owner.command == "compare" and (path / name / RESULTS).exists():
            return path / name
    return path


def best_run(path: Path) -> str:
    """The first seed of the best arm or point. The luckiest seed would flatter it."""
    study = load_study(deciding_folder(path))
    rows = [result for result in study.results if result.status == "ok"]
    if study.comparison:
        arm = best_arm(study.comparison, study.goal)
        rows = [r for r in rows if r.phase == "confirm" and arm and r.arm == arm.name]
    elif study.best:
        rows = [r for r in rows if (r.arm, r.point) == (study.best.arm, study.best.point)]
    elif len(study.points) > 1:
        rows = []
    if not rows:
        raise UserError(
            f"{study.path} has no best run, as its runs diverged, missed the target or have no "
            "validation text in common; name one from the run column of results.csv"
        )
    rows = [row for row in rows if row.target_step] or rows
    log.info("Taking seed %d of the arm %s, the best in %s.", rows[0].seed, rows[0].arm, study.path)
    return rows[0].run


def extract(study: str | Path, run: str | None = None, *, out: str | Path) -> Run:
    """Store the `run` of results.csv at `out`, for `sample`, `eval` and `train --init`."""
    path = study_directory(Path(study))
    read_manifest(path / MARKER, "study")
    run = run or best_run(Path(study))
    plan = read_plan(path)
    places = {m.run: (cohort, i) for cohort in plan for i, m in enumerate(cohort.members)}
    if run not in places:
        raise UserError(f"{study} has no run {run!r}; take one from the run column of results.csv")
    cohort, index = places[run]
    config = cohort.configs()[index]
    kept = keep_data(config, path, copy=False)  # The study may have moved, with its data.
    config = override(config, {key: file for key, file in kept.items() if Path(file).exists()})
    if not cohort.is_finished(path):
        raise UserError(f"the run {run} has not finished; repeat the study's command first")
    tokenizer = read_tokenizer(cohort.folder(path)) if cohort.origin else None
    dataset = load_dataset(config, tokenizer, any_lines=True)
    if dataset.digest != cohort.data_hash:
        raise UserError(f"{config.data.path} has changed since the study trained on it; restore it")
    folder = CohortFolder(path, cohort, dataset, resolved(config))
    rehearsals = Rehearsals()
    if not folder.is_current(rehearsals.code) and not folder.replays(rehearsals, write=False):
        raise UserError(
            f"a plugin's or jaxgpt's code has changed what the run {run} computes; undo that, or "
            "repeat the study's command"
        )
    params, progress = jax.tree.map(lambda x: x[index], folder.weights()), folder.progress()[index]
    stored = store_run(
        out,
        config,
        dataset.tokenizer,
        params,
        progress,
        data_hash=dataset.digest,
        known=dataset.known,
        step_flops=step_flops(config, dataset),
        **cohort.origin,
    )
    history = MetricsFile(stored.path)
    for stretch in stretches(read_arrays(folder.path / "curves.npz"), index):
        history.append(stretch, [progress])
    return stored


def stretches(curves: dict[str, NDArray], member: int) -> Iterator[Stretch]:
    """One member's curves, from each evaluation to the next."""
    steps, evaluated = len(curves.pop("steps")), curves.pop("valid_steps").tolist()
    own = {name: values[member, None] for name, values in curves.items()}
    ends = evaluated or [steps]
    for i, (first, end) in enumerate(zip([0, *ends], ends, strict=False)):
        metrics = {k: v[:, first:end] for k, v in own.items() if not is_validation(k)}
        evaluation = {k: v[:, i] for k, v in own.items() if k not in metrics and evaluated}
        yield Stretch(first, metrics, evaluation)
