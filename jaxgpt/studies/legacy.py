"""Recognising the study in a directory of format 1, which records no study file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from jaxgpt.config import OPTIONS, flatten, override, read_toml
from jaxgpt.runs.directory import PLACEMENT
from jaxgpt.storage.files import read_json
from jaxgpt.studies.candidates import Candidate
from jaxgpt.studies.design import Design
from jaxgpt.studies.results import load_study

# The seeds vary, the data fills in the vocabulary size, and the others leave a run as it is.
IGNORED = ("seed", "model.vocab_size", "sample.", *PLACEMENT)


def has_planned(directory: Path, arms: Sequence[Candidate]) -> bool:
    """Whether the directory's plan has every point of the arms, which even a stopped study has."""
    planned: dict[str, dict[str, Any]] = {}
    for cohort in read_json(directory / "plan.json"):
        for member in cohort["members"]:
            settings = flatten(cohort["config"] | {"optim": member["optim"]})
            settings |= {OPTIONS + name: value for name, value in settings.pop("model.options", [])}
            settings |= member.get("numbers", {})
            settings = {k: v for k, v in settings.items() if not k.startswith(IGNORED)}
            planned[repr(settings)] = settings
    wanted = (flatten(override(arm.config, point)) for arm in arms for point in arm.points)
    return all(
        any(all(alike(old[key], new.get(key)) for key in old) for old in planned.values())
        for new in wanted
    )


def has_results(directory: Path, command: str, design: Design) -> bool:
    """Whether the directory's results come from this very command and study."""
    if not (file := directory / "study.toml").exists():
        return False
    stored_command = "compare" if load_study(directory).comparison else "sweep"
    stored, given = read_toml(file), msgspec.to_builtins(design)
    same_order = list(stored.get("arms", {})) == list(design.arms)
    return command == stored_command and same_order and alike(stored, given)


def alike(old: Any, new: Any) -> bool:
    """Equal, but for paths that have moved with the current folder."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(alike(old[key], new[key]) for key in old)
    if isinstance(old, list) and isinstance(new, list | tuple):
        return len(old) == len(new) and all(map(alike, old, new))
    return old == new or (isinstance(old, str) and isinstance(new, str) and moved(old, new))


def moved(old: str, new: str) -> bool:
    here = Path.cwd()
    if not Path(new).is_relative_to(here) or (
        Path(old).is_relative_to(here) and Path(old).exists()
    ):
        return False
    inside = Path(new).relative_to(here).parts
    return Path(old).parts[-len(inside) :] == inside
