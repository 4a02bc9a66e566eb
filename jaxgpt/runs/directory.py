"""The files of a run, other than its checkpoints."""

import contextlib
import importlib.metadata
import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import msgspec
import numpy as np
from numpy.typing import NDArray

from jaxgpt.config import Config, flatten, override, read_settings
from jaxgpt.data.tokenizers import Tokenizer, restore_tokenizer
from jaxgpt.errors import UserError
from jaxgpt.runs.files import FORMAT, STAMP, read_json, sync, write_json, write_whole
from jaxgpt.training.loop import Stretch

MANIFEST = "manifest.json"
# Settings that change a model by rounding at most. The data's hash stands in for its name.
PLACEMENT = ("train.save_every", "train.devices", "train.sharding", "train.remat")
INCIDENTAL = ("sample.", "data.path", "data.encoding", "data.tokenizer", *PLACEMENT)


def essentials(config: Config) -> dict[str, Any]:
    return {key: value for key, value in flatten(config).items() if not key.startswith(INCIDENTAL)}


def environment() -> dict[str, Any]:
    """What a run's rounding depends on."""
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
    except (ValueError, LookupError, TypeError, EOFError) as error:
        raise UserError(f"{path} is damaged ({error!r}); restore it from a copy") from None


def read_manifest(path: Path, kind: str) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"{path.parent} is not a {kind}: it has no {path.name}; check the path")
    manifest = read_json(path)
    with damage_named(path):
        version = manifest["format"]
    if version != FORMAT:
        raise UserError(
            f"{path.parent} has format {version} and this jaxgpt reads format "
            f"{FORMAT}; upgrade jaxgpt"
        )
    return manifest


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.toml"
        self.metrics_file = path / "metrics.jsonl"
        self.checkpoints = path / "checkpoints"

    def create(
        self, config: Config, tokenizer: Tokenizer, known: NDArray | None, origin: dict[str, Any]
    ) -> None:
        """The manifest comes first, to claim the folder, and the config last, to complete it."""
        write_json(self.path / MANIFEST, {**STAMP, **origin, **environment()})
        write_json(self.path / "vocabulary.json", tokenizer.describe())
        if known is not None:
            np.save(buffer := io.BytesIO(), known)
            write_whole(self.path / "documents.npy", buffer.getvalue())
        self.write_config(config)

    def write_config(self, config: Config) -> None:
        # Data that lies inside the run moves with it.
        source, home = Path(config.data.path), self.path.resolve()
        if source.is_relative_to(home):
            config = override(config, {"data.path": source.relative_to(home)})
        write_whole(self.config_file, msgspec.toml.encode(config))

    def manifest(self) -> dict[str, Any]:
        return read_manifest(self.path / MANIFEST, "run")

    def config(self) -> Config:
        return override(Config(), read_settings(self.config_file))

    def tokenizer(self) -> Tokenizer:
        with damage_named(path := self.path / "vocabulary.json"):
            return restore_tokenizer(read_json(path))

    def known(self) -> NDArray | None:
        with damage_named(path := self.path / "documents.npy"):
            return np.load(path, allow_pickle=False) if path.exists() else None

    def metrics(self) -> list[dict[str, Any]]:
        text = self.metrics_file.read_bytes() if self.metrics_file.exists() else b""
        return msgspec.json.Decoder().decode_lines(text[: text.rfind(b"\n") + 1])

    def rewind_metrics(self, steps: int) -> None:
        """Drop the lines of steps that were taken after the last checkpoint."""
        with self.metrics_file.open("a+b") as file:
            file.seek(0)
            line = file.readline()
            # An imported run has no lines for the steps that it took elsewhere.
            before = msgspec.json.decode(line)["step"] - 1 if line.endswith(b"}\n") else steps
            file.seek(0)
            file.truncate(sum(map(len, itertools.islice(file, max(steps - before, 0)))))

    def append_metrics(self, stretch: Stretch, reached: int) -> None:
        """A line for each step of the stretch up to `reached`."""
        steps = range(stretch.first + 1, reached + 1)
        columns = zip(steps, stretch.loss[0].tolist(), stretch.lr[0].tolist(), strict=False)
        lines = [{"step": step, "loss": loss, "lr": lr} for step, loss, lr in columns]
        if stretch.valid_loss is not None and len(lines) == stretch.loss.shape[1]:
            lines[-1]["valid_loss"] = float(stretch.valid_loss[0])
        with self.metrics_file.open("ab") as file:
            file.write(msgspec.json.Encoder().encode_lines(lines))

    def sync_metrics(self) -> None:
        sync(self.metrics_file)
