"""looks.json: which seeds' scores a study directory has already shown, and for which question."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from jaxgpt.accel import hosts
from jaxgpt.runs.directory import damage_named
from jaxgpt.storage.files import read_json, write_json
from jaxgpt.studies.results import RESULTS, Result, load_study

LOOKS = "looks.json"


class Look(Struct):
    runs: list[str]
    """Each name ends in its seed. A sweep has just `sweep-SEED`."""
    baseline: list[str] | None = None
    """The runs that the others were compared with; None if that was not recorded."""


def look_at(results: Sequence[Result], baseline: str | None) -> Look:
    runs = {r.run if r.phase == "confirm" else f"sweep-{r.seed}" for r in results}
    return Look(sorted(runs), sorted(r.run for r in results if r.arm == baseline))


def read_looks(directory: Path) -> list[Look]:
    with damage_named(file := directory / LOOKS):
        stored = msgspec.convert(read_json(file), list[Look | list[str]]) if file.exists() else []
    looks = [look if isinstance(look, Look) else Look(look) for look in stored]
    # Format 1 holds only the runs. Its results name the baseline of its last look.
    if any(isinstance(look, list) for look in stored) and (directory / RESULTS).exists():
        study = load_study(directory)
        if study.comparison:
            confirmed = [result for result in study.results if result.phase == "confirm"]
            last = look_at(confirmed, study.comparison.arms[0].name)
            looks = [last if look.runs == last.runs else look for look in looks]
    return looks


def record_look(directory: Path, results: Sequence[Result], baseline: str | None = None) -> bool:
    """Record this look at the scores. Was there an earlier, other one at any of its seeds?"""
    look, looks = look_at(results, baseline), read_looks(directory)
    same = (i for i, old in enumerate(looks) if old in (look, Look(look.runs)))
    index = next(same, len(looks))
    looks[index : index + 1] = [look]
    if hosts.is_leader():
        write_json(directory / LOOKS, msgspec.to_builtins(looks))
    seen = {int(run.rpartition("-")[2]) for old in looks[:index] for run in old.runs}
    return any(result.seed in seen for result in results)
