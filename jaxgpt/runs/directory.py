"""The files of a run, other than its checkpoints and metrics. This imports no JAX."""

import contextlib
import importlib.metadata
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from jaxgpt.config import PATH_KEYS, Config, flatten, nested, override, read_settings
from jaxgpt.data.tokenizers import Tokenizer, restore_tokenizer
from jaxgpt.errors import UserError
from jaxgpt.runs.own_data import keep_data
from jaxgpt.storage.files import FORMAT, STAMP, is_marker, read_json, write_json, write_whole
from jaxgpt.storage.migrations import began_in_format_1, format_1_settings, stored_config

MANIFEST, VOCABULARY = "manifest.json", "vocabulary.json"
# Settings that change a model by rounding at most. The data's hash stands in for its name.
PLACEMENT = ("train.save_every", "train.devices", "train.sharding", "train.remat")
INCIDENTAL = (
    "sample.",
    "data.path",
    "data.encoding",
    "data.format",
    "data.field",
    "data.separator",
    "data.tokenizer",
    "train.keep_every",
    *PLACEMENT,
)


def essentials(config: Config) -> dict[str, Any]:
    flat = flatten(config) | {f"data.{name}": "a file" for name in config.data.held_out_files}
    return {key: value for key, value in flat.items() if not key.startswith(INCIDENTAL)}


def differences(before: Config, now: Config) -> list[str]:
    """In words, the changes that make another experiment."""
    old, new = essentials(before), essentials(now)
    del new["train.accumulate"]  # A smaller machine may need more passes.
    return [
        f"{key} was {old[key]!r} and is now {new[key]!r}"
        for key in new
        if old.get(key, new[key]) != new[key]  # A plugin may have gained an option.
    ]


def summary(differences: list[str]) -> str:
    more = f" and {len(differences) - 4} more" if len(differences) > 4 else ""
    return "; ".join(differences[:4]) + more


def environment() -> dict[str, Any]:
    """What a run's rounding depends on."""
    import jax

    libraries = ("jaxgpt", "jax", "jaxlib", "optax", "orbax-checkpoint", "numpy")
    return {
        "versions": {name: importlib.metadata.version(name) for name in libraries},
        "devices": [device.device_kind for device in jax.devices()],
    }


@contextlib.contextmanager
def damage_named(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (ValueError, LookupError, TypeError, EOFError, msgspec.MsgspecError) as error:
        raise UserError(f"{path} is damaged ({error!r}); restore it from a copy") from None


def read_manifest(path: Path, kind: str) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"{path.parent} is not a {kind}: it has no {path.name}; check the path")
    manifest = read_json(path)
    with damage_named(path):
        version = manifest["format"]
    if version not in range(1, FORMAT + 1):
        raise UserError(
            f"{path.parent} has format {version} and this jaxgpt reads up to format "
            f"{FORMAT}; upgrade jaxgpt"
        )
    return manifest


def read_tokenizer(folder: Path) -> Tokenizer:
    with damage_named(path := folder / VOCABULARY):
        return restore_tokenizer(read_json(path))


def upgrade(path: Path, manifest: dict[str, Any]) -> None:
    """An older jaxgpt must not take up what this one adds to a directory."""
    if manifest["format"] != FORMAT:
        write_json(path, {"began_in_format": manifest["format"]} | manifest | STAMP)


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.toml"
        self.checkpoints = path / "checkpoints"
        self.before_decay = path / "before-decay"
        """Under `wsd`, the checkpoint from which a longer run goes on."""

    def weights(self, step: int) -> Path:
        """Where `train.keep_every` keeps them."""
        return self.path / "weights" / str(step)

    def kept_steps(self) -> list[int]:
        folders = self.path.glob("weights/*")
        return sorted(int(folder.name) for folder in folders if folder.name.isdecimal())

    def create(
        self, config: Config, tokenizer: Tokenizer, known: NDArray | None, origin: dict[str, Any]
    ) -> None:
        """The manifest comes first, to claim the folder, and the config last, to complete it."""
        write_json(self.path / MANIFEST, {**STAMP, **origin, **environment()})
        write_json(self.path / VOCABULARY, tokenizer.describe())
        if known is not None:
            np.save(buffer := io.BytesIO(), known)
            write_whole(self.path / "documents.npy", buffer.getvalue())
        self.write_config(config)

    def update(self, config: Config) -> None:
        """Before a run goes on: its settings that may change, and the format that it now writes."""
        upgrade(self.path / MANIFEST, manifest := self.manifest())
        if self.config() != config or manifest["format"] != FORMAT:
            self.write_config(config)

    @property
    def resumable(self) -> bool:
        """Whether it has an optimizer's state, which an imported or extracted model lacks."""
        return self.manifest().get("resumable", True)

    def is_fine_tune(self) -> bool:
        """Whether it began from another run, and has saved weights of its own."""
        begun = is_marker(self.path / MANIFEST) and any(self.checkpoints.glob("[0-9]*"))
        return begun and "init" in self.manifest()

    def began_in_format_1(self) -> bool:
        whole = self.config_file.exists() and is_marker(self.path / MANIFEST)
        return whole and began_in_format_1(self.manifest())

    def kept_format_1_settings(self, config: Config) -> dict[str, Any]:
        """Of a run that format 1 began: what its command meant then, where `config` differs."""
        if not self.began_in_format_1():
            return {}
        given, then = flatten(config), format_1_settings(self.config())
        return {key: value for key, value in then.items() if given[key] != value}

    def write_config(self, config: Config) -> None:
        home = self.path.resolve()

        def placed(value: object) -> object:
            """Data that lies inside the run moves with it."""
            if isinstance(value, tuple):
                return tuple(map(placed, value))
            inside = isinstance(value, str) and Path(value).is_relative_to(home)
            return str(Path(str(value)).relative_to(home)) if inside else value

        flat = flatten(config) | keep_data(config, self.path)
        config = override(config, {key: placed(flat[key]) for key in PATH_KEYS})
        write_whole(self.config_file, msgspec.toml.encode(nested(config)))

    def manifest(self) -> dict[str, Any]:
        return read_manifest(self.path / MANIFEST, "run")

    def config(self) -> Config:
        return stored_config(read_settings(self.config_file))

    def tokenizer(self) -> Tokenizer:
        return read_tokenizer(self.path)

    def known(self) -> NDArray | None:
        with damage_named(path := self.path / "documents.npy"):
            return np.load(path, allow_pickle=False) if path.exists() else None
