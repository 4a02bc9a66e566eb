"""One member of a study as an ordinary run directory."""

from pathlib import Path

import jax

from jaxgpt.data.dataset import load_dataset
from jaxgpt.engine.trainer import Stretch
from jaxgpt.errors import UserError
from jaxgpt.runs.directory import RunDirectory, read_manifest
from jaxgpt.runs.run import Run
from jaxgpt.runs.store import store_run
from jaxgpt.studies.cohort import CohortFolder
from jaxgpt.studies.directory import MARKER, StudyDirectory
from jaxgpt.studies.results import load_study


def best_run(path: Path) -> str:
    """The first seed of the best point. The luckiest seed would flatter it."""
    study = load_study(path)
    best = study.best or study.results[0]
    return next(r.run for r in study.results if (r.arm, r.point) == (best.arm, best.point))


def extract(study: str | Path, run: str | None = None, *, out: str | Path) -> Run:
    """Store the `run` of results.csv at `out`, for `sample`, `eval` and `train --init`."""
    path = Path(study)
    read_manifest(path / MARKER, "study")
    run = run or best_run(path)
    plan = StudyDirectory(path).stored_plan()
    places = {m.run: (cohort, i) for cohort in plan for i, m in enumerate(cohort.members)}
    if run not in places:
        raise UserError(f"{study} has no run {run!r}; take one from the run column of results.csv")
    cohort, index = places[run]
    folder, config = CohortFolder(path, cohort), cohort.configs()[index]
    if not folder.finished:
        raise UserError(f"the run {run} has not finished; repeat the study's command first")
    dataset = load_dataset(config.data)
    if dataset.digest != cohort.data_hash:
        raise UserError(f"{config.data.path} has changed since the study trained on it; restore it")
    params, progress = jax.tree.map(lambda x: x[index], folder.weights()), folder.progress()[index]
    stored = store_run(
        out,
        config,
        dataset.tokenizer,
        params,
        progress,
        data_hash=dataset.digest,
        known=dataset.known,
    )
    curves, directory = folder.curves(), RunDirectory(stored.path)
    ends = curves["valid_steps"].tolist() or [config.train.steps]
    for i, (first, end) in enumerate(zip([0, *ends], ends, strict=False)):
        loss, lr = (curves[name][index, None, first:end] for name in ("loss", "lr"))
        valid = curves["valid_loss"][index, i : i + 1] if dataset.valid.targets else None
        directory.append_metrics(Stretch(first, loss, lr, valid), progress.step)
    return stored
