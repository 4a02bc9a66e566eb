"""Where a study goes, so that no study file or command replaces the results of another.

The studies in one directory share its runs and its looks. The first keeps its results at the top,
and each later one in a folder below. sources.json says whose are where.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from jaxgpt.accel import hosts
from jaxgpt.config import Settings
from jaxgpt.errors import UserError
from jaxgpt.runs.directory import damage_named, read_manifest
from jaxgpt.storage.files import fresh_directory, is_marker, read_json, write_json
from jaxgpt.storage.migrations import began_in_format_1
from jaxgpt.studies import legacy
from jaxgpt.studies.candidates import Candidate, candidates
from jaxgpt.studies.design import Design
from jaxgpt.studies.results import RESULTS, SOURCES, study_directory

STUDIES = Path("studies")
TOP = "."
MARKER = "study.json"

Source = str | Path | Settings | None
Command = Literal["sweep", "compare"]


class Owner(Struct, frozen=True):
    """The command and study file whose results a folder holds."""

    command: Command
    file: str | None = None
    """None for a study given in Python."""
    relative: str | None = None
    """The file as seen from the study directory, which holds when the two move together."""

    def same_file(self, other: "Owner") -> bool:
        return self.file == other.file or self.relative == other.relative


class Sources(Struct):
    folders: dict[str, Owner] = {}
    legacy: bool = False
    """Whether the directory has runs from before their sources were recorded."""


def is_of_format_1(path: Path) -> bool:
    return is_marker(path / MARKER) and began_in_format_1(read_manifest(path / MARKER, "study"))


def read_sources(directory: Path) -> Sources:
    if (file := directory / SOURCES).exists():
        with damage_named(file):
            return msgspec.convert(read_json(file), Sources)
    return Sources(legacy=(directory / "plan.json").exists())


def owner_of(study: Source, command: Command, directory: Path) -> Owner:
    if not isinstance(study, str | Path):
        return Owner(command)
    file = Path(study).resolve()
    try:
        return Owner(command, str(file), os.path.relpath(file, directory.resolve()))
    except ValueError:  # They are on different drives.
        return Owner(command, str(file), str(file))


def numbered(name: str) -> Iterator[str]:
    return itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))


def locate(
    study: Source, out: str | Path | None, arms: Sequence[Candidate], create: bool = True
) -> Path:
    """A study file has a directory of its own, so that repeating the command goes on with it."""
    if out:
        return study_directory(Path(out))
    if not isinstance(study, str | Path):
        hosts.need_out()
        return fresh_directory(STUDIES, "study") if create else STUDIES
    stem = Path(study).stem
    pattern = re.compile(rf"{re.escape(stem)}(-\d+)?")
    found = {p: read_sources(p) for p in sorted(STUDIES.glob("*")) if pattern.fullmatch(p.name)}
    for path, sources in found.items():
        if any(map(owner_of(study, "sweep", path).same_file, sources.folders.values())):
            return path
    for path, sources in found.items():
        if sources.legacy and legacy.has_planned(path, arms):
            return path
    taken = {path.name for path, sources in found.items() if sources.folders or sources.legacy}
    return STUDIES / next(name for name in numbered(stem) if name not in taken)


def arms_of(study: Source, out: str | Path | None, design: Design) -> list[Candidate]:
    """A study that format 1 began chose its preset by reading the data as plain text."""
    stem = Path(study).stem if isinstance(study, str | Path) else None
    near = [path for path in STUDIES.glob("*") if stem and path.name.startswith(stem)]
    if any(map(is_of_format_1, [study_directory(Path(out))] if out else near)):
        with contextlib.suppress(UserError):  # Then it is not that study.
            arms = candidates(design, format_1=True)
            if is_of_format_1(locate(study, out, arms, create=False)):
                return arms
    return candidates(design)


def claim(directory: Path, study: Source, command: Command, design: Design) -> Path:
    """The folder for this study's results. The caller holds the directory's lock."""
    sources, owner = read_sources(directory), owner_of(study, command, directory)
    folders = sources.folders
    for name, known in folders.items():
        if owner.relative == str(Path(name, "study.toml")):  # The stored copy stands for its file.
            owner = replace(known, command=command)
    own = (n for n, known in folders.items() if known.command == command and known.same_file(owner))
    if (folder := next(own, None)) is None:
        free = TOP not in folders and (
            not (directory / RESULTS).exists() or legacy.has_results(directory, command, design)
        )
        unused = (n for n in numbered(command) if not (n in folders or (directory / n).exists()))
        folder = TOP if free else next(unused)
    folders[folder] = owner
    hosts.meet()  # Every host has read the sources before they change.
    if hosts.is_leader():
        write_json(directory / SOURCES, msgspec.to_builtins(sources))
    return directory / folder
