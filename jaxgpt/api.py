"""`sweep` and `compare` as users call them: the study, then its report."""

import logging
from pathlib import Path
from typing import Any

from jaxgpt.accel import hosts
from jaxgpt.config import flatten
from jaxgpt.data.downloads import asking_once
from jaxgpt.data.objects import PythonData, as_files
from jaxgpt.errors import UserError, exhaustion_explained
from jaxgpt.runs.own_data import keep_data
from jaxgpt.studies.design import read_design
from jaxgpt.studies.directory import StudyDirectory
from jaxgpt.studies.location import Source, arms_of, locate
from jaxgpt.studies.results import Study
from jaxgpt.studies.sweep import run_sweep


@asking_once()
@exhaustion_explained()
def sweep(
    study: Source = None,
    out: str | Path | None = None,
    *,
    data: PythonData | None = None,
    report: bool = True,
    quiet: bool = False,
    **design: Any,
) -> Study:
    """Train every arm × point × seed. The same `out` trains only what is new.

    `study` is a TOML file or a dict of that shape, and `design` its keys as arguments:
    `sweep(preset="microgpt", grid={"optim.lr": [0.003, 0.01]}, seeds=8)`. Given both,
    the arguments merge into the study's tables by key. `data` is as for `train`.
    """
    out, design = with_data(study, out, design, data)
    return reported(run_sweep(study, out, quiet, design), report)


@asking_once()
@exhaustion_explained()
def compare(
    study: Source = None,
    out: str | Path | None = None,
    *,
    data: PythonData | None = None,
    report: bool = True,
    quiet: bool = False,
    **design: Any,
) -> Study:
    """Tune each arm, then test it against the first on fresh seeds. Arguments as for `sweep`."""
    from jaxgpt.studies.compare import run_compare

    out, design = with_data(study, out, design, data)
    return reported(run_compare(study, out, quiet, design), report)


def with_data(
    study: Source, out: str | Path | None, design: dict[str, Any], data: PythonData | None
) -> tuple[str | Path | None, dict[str, Any]]:
    """The study's directory, which keeps `data`, and the design that reads it from there."""
    if data is None:
        return out, design
    with as_files(data) as files:
        settings = flatten(design.get("set", {})) | files
        arms = arms_of(study, out, read_design(study, design | {"set": settings}))
        directory = StudyDirectory(locate(study, out, arms))
        with directory.open():
            settings |= keep_data(files, directory.path, copy=hosts.is_leader())
        hosts.meet()
    return out or directory.path, design | {"set": settings}


def reported(study: Study, wanted: bool) -> Study:
    if wanted and hosts.is_leader():
        from jaxgpt.reports.report import report

        try:
            report(study.path)
        except UserError as error:  # The results are safe, and must still reach the user.
            logging.getLogger("jaxgpt").warning("No report was written: %s", error)
    return study
