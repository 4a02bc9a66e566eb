"""From what a user names, such as a file, to a config."""

import logging
from pathlib import Path

from jaxgpt.config import Config, Settings, anchor_paths, override, read_settings
from jaxgpt.config import preset as named_preset
from jaxgpt.data.corpus import corpus_settings, is_folder
from jaxgpt.data.reading import documents, read_text, tidy
from jaxgpt.errors import UserError
from jaxgpt.runs.directory import RunDirectory

log = logging.getLogger("jaxgpt")

SHORT_LINE = 40
NEARLY_ALL = 0.95
ANSWERS = ("data.answer_after", "data.answer_field", "data.task")


def looks_like_list(text: str) -> bool:
    lines = documents(tidy(text))
    return sum(len(line) <= SHORT_LINE for line in lines) >= NEARLY_ALL * len(lines)


def configure(
    file: str | Path | None = None,
    settings: Settings | None = None,
    *,
    preset: str | None = None,
    config_file: str | Path | None = None,
    init: str | Path | None = None,
    out: str | Path | None = None,
) -> Config:
    """A preset, then a TOML file, then `settings`. Without a preset, one is chosen for the data.

    With `init`, the model is that run's, and the default recipe is one for fine-tuning it.
    `out` is where the run goes: a fine-tune that has begun there no longer needs its `init`.
    """
    changes = read_settings(Path(config_file)) if config_file else {}
    changes |= anchor_paths(settings or {}, Path.cwd())
    if file == "":  # Most likely a shell variable that is not set.
        raise UserError("the file name is empty; name a file, or none for the bundled names")
    if file is not None:
        changes |= anchor_paths({"data.path": file}, Path.cwd())
    if isinstance(path := changes.get("data.path"), str) and is_folder(path):
        changes |= corpus_settings(Path(path), changes)
    if (init := model_source(init, out)) is not None:
        from jaxgpt.runs.finetune import inherit  # It loads JAX.

        return inherit(init, changes, preset)
    if preset is None and any(changes.get(key) for key in ANSWERS):
        log.info("Using the preset %s.", preset := "answers")
    elif preset is None and changes.get("data.path"):
        data = override(Config(), {k: v for k, v in changes.items() if k.startswith("data.")}).data
        if "data.mode" in changes:
            lines, reason = data.mode == "lines", f"data.mode is {data.mode}"
        else:
            lines = looks_like_list(read_text(data.path, data.encoding))
            reason = "nearly all lines are short" if lines else "this is running text"
        preset = "lines" if lines else "text"
        log.info("Using the preset %s: %s.", preset, reason)
    config = named_preset(preset or "microgpt", changes)
    kept = RunDirectory(Path(out)).first_release_settings(config) if out else {}
    for key in kept.keys() & changes.keys():
        raise UserError(
            f"{out} holds another run ({key} was {kept[key]!r} and is now {changes[key]!r}); "
            "leave the setting out to resume it, or choose another --out"
        )
    return config


def model_source(init: str | Path | None, out: str | Path | None) -> str | Path | None:
    """The run whose model a fine-tune takes: `init`, or if that is gone, the fine-tune itself."""
    gone = init is None or not Path(init).exists()
    return out if gone and out and RunDirectory(Path(out)).is_fine_tune() else init
