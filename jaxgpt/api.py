"""`sweep` and `compare` as users call them: the study, then its report."""

import logging
from pathlib import Path
from typing import Any

from jaxgpt.accel import hosts
from jaxgpt.data.downloads import asking_once
from jaxgpt.errors import UserError, exhaustion_explained
from jaxgpt.studies.location import Source
from jaxgpt.studies.results import Study
from jaxgpt.studies.sweep import run_sweep


@asking_once()
@exhaustion_explained()
def sweep(
    study: Source = None,
    out: str | Path | None = None,
    *,
    report: bool = True,
    quiet: bool = False,
    **design: Any,
) -> Study:
    """Train every arm × point × seed. The same `out` trains only what is new.

    `study` is a TOML file or a dict of that shape, and `design` its keys as arguments:
    `sweep(preset="microgpt", grid={"optim.lr": [0.003, 0.01]}, seeds=8)`. Given both,
    the arguments merge into the study's tables by key.
    """
    return reported(run_sweep(study, out, quiet, design), report)


@asking_once()
@exhaustion_explained()
def compare(
    study: Source = None,
    out: str | Path | None = None,
    *,
    report: bool = True,
    quiet: bool = False,
    **design: Any,
) -> Study:
    """Tune each arm, then test it against the first on fresh seeds. Arguments as for `sweep`."""
    from jaxgpt.studies.compare import run_compare

    return reported(run_compare(study, out, quiet, design), report)


def reported(study: Study, wanted: bool) -> Study:
    if wanted and hosts.is_leader():
        from jaxgpt.reports.report import report

        try:
            report(study.path)
        except UserError as error:  # The results are safe, and must still reach the user.
            logging.getLogger("jaxgpt").warning("No report was written: %s", error)
    return study
