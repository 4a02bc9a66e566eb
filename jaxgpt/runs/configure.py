"""From what a user names, such as a file, to a config."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxgpt.config import (
    LENGTHS,
    Config,
    Settings,
    anchor_paths,
    given_budget,
    override,
    read_settings,
)
from jaxgpt.config import preset as named_preset
from jaxgpt.data.corpus import corpus_settings, is_corpus
from jaxgpt.data.ids import is_ids
from jaxgpt.errors import UserError
from jaxgpt.runs.directory import RunDirectory
from jaxgpt.runs.recipes import Outline, choose_preset, fitted
from jaxgpt.storage.migrations import FORMAT_1_READING

log = logging.getLogger("jaxgpt")

ANSWERS = ("data.answer_after", "data.answer_field", "data.task")


def configure(
    file: str | Path | Sequence[str | Path] | None = None,
    settings: Settings | None = None,
    *,
    preset: str | None = None,
    config_file: str | Path | None = None,
    init: str | Path | None = None,
    from_run: str | Path | None = None,
    out: str | Path | None = None,
    format_1: bool = False,
) -> Config:
    """A preset, then a TOML file, then `settings`. Without a preset, one is fitted to the data.

    With `init`, the model is that run's, and the default recipe is one for fine-tuning it.
    With `from_run`, that run's config takes the place of the preset.
    `out` is where the run goes: a fine-tune that has begun there no longer needs its `init`.
    With `format_1`, or if that began `out`, the preset is the one that format 1 chose.
    """
    changes = read_settings(Path(config_file)) if config_file else {}
    flags = anchor_paths(settings or {}, Path.cwd())
    if given_budget(flags):
        changes = {key: value for key, value in changes.items() if key not in LENGTHS}
    changes |= flags
    if "" in (file if isinstance(file, list) else [file]):  # Most likely an unset shell variable.
        raise UserError("the file name is empty; name a file, or none for the bundled names")
    if file is not None:
        changes |= anchor_paths({"data.path": file}, Path.cwd())
    if from_run is not None:
        if preset:
            raise UserError("--from keeps the settings of its run; leave --preset out")
        return override(resumable(from_run).config(), changes)
    if is_corpus(path := changes.get("data.path", "")):
        changes |= corpus_settings(Path(path), changes)
    elif is_ids(path):
        changes = {"data.mode": "stream", "data.split": "end"} | changes
    elif changes.get("data.answer_after") or changes.get("data.answer_field"):
        changes.setdefault("data.mode", "lines")
    if (init := model_source(init, out)) is not None:
        from jaxgpt.runs.finetune import inherit  # It loads JAX.

        return inherit(init, changes, preset)
    if preset is None and any(changes.get(key) for key in ANSWERS):
        log.info("Using the preset %s.", preset := "answers")
    elif preset is None and changes.get("data.path"):
        old = format_1 or (out and RunDirectory(Path(out)).began_in_format_1())
        data = override(Config(), (FORMAT_1_READING if old else {}) | data_changes(changes)).data
        outline = None if is_corpus(path) or is_ids(path) else Outline.of(data)
        if outline and "data.mode" not in changes:
            preset = choose_preset(outline)
        else:
            preset = "lines" if data.mode == "lines" else "text"
            log.info("Using the preset %s: data.mode is %s.", preset, data.mode)
        if outline and not old:
            changes = {**fitted(preset, outline, changes), **changes}
    config = named_preset(preset or "microgpt", changes)
    kept = RunDirectory(Path(out)).kept_format_1_settings(config) if out else {}
    for key in kept.keys() & changes.keys():
        raise UserError(
            f"{out} holds another run ({key} was {kept[key]!r} and is now {changes[key]!r}); "
            "leave the setting out to resume it, or choose another --out"
        )
    return config


def data_changes(changes: Settings) -> dict[str, Any]:
    return {key: value for key, value in changes.items() if key.startswith("data.")}


def resumable(run: str | Path) -> RunDirectory:
    if not (directory := RunDirectory(Path(run))).resumable:
        raise UserError(
            f"{run} holds a model without its optimizer's state, so it cannot resume; "
            f"train on from it with --init {run} and another --out"
        )
    return directory


def model_source(init: str | Path | None, out: str | Path | None) -> str | Path | None:
    """The run whose model a fine-tune takes: `init`, or if that is gone, the fine-tune itself."""
    gone = init is None or not Path(init).exists()
    return out if gone and out and RunDirectory(Path(out)).is_fine_tune() else init
