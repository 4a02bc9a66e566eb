"""Any model as one safetensors file, with its config and tokenizer in the metadata."""

import json
from pathlib import Path

import msgspec

from jaxgpt.config import Config, flatten, nested, override
from jaxgpt.data.tokenizers import restore_tokenizer
from jaxgpt.engine.progress import Progress
from jaxgpt.errors import UserError
from jaxgpt.exchange.arrays import Tensors, checked, write_tensors
from jaxgpt.model.init import gpt_shapes
from jaxgpt.runs.run import Run
from jaxgpt.runs.store import store_run
from jaxgpt.storage.checkpoints import map_named, named
from jaxgpt.storage.migrations import stored_config

PARTS = ("jaxgpt.config", "jaxgpt.tokenizer", "jaxgpt.progress")


def without_paths(config: Config) -> Config:
    """Paths mean nothing on another machine, and say too much about this one."""
    data = {"path": "", "valid": config.data.valid_share, "test": config.data.test_share}
    return override(config, data=data | {"tokenizer": Path(config.data.tokenizer).name})


def write(run: Run, path: Path) -> None:
    values = (nested(without_paths(run.config)), run.tokenizer.describe(), run.progress)
    texts = (msgspec.json.encode(value).decode() for value in values)
    write_tensors(path, named(run.params), dict(zip(PARTS, texts, strict=True)))


def read(path: Path, out: Path) -> Run:
    metadata = (arrays := Tensors(path)).metadata
    if not metadata.keys() >= set(PARTS):
        raise UserError(f"jaxgpt did not export {path}; for transformers, give the whole folder")
    try:
        settings, description, progress = (json.loads(metadata[part]) for part in PARTS)
        config = without_paths(stored_config(flatten(settings)))
        tokenizer = restore_tokenizer(description)
        progress = msgspec.convert(progress, Progress)
        if tokenizer.vocab_size != config.model.vocab_size:
            raise ValueError("the tokenizer does not fit the model")
    except UserError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UserError(f"{path} has damaged metadata ({error}); export it again") from None
    shapes = gpt_shapes(config.model)
    params = map_named(lambda name, leaf: checked(arrays, name, leaf.shape), shapes)
    if extra := arrays.keys() - named(shapes).keys():
        raise UserError(f"{path} holds {min(extra)!r}, which its config lacks; export it again")
    return store_run(out, config, tokenizer, params, progress, source=path.name)
