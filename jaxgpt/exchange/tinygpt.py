"""TinyGPT's JSON: weights `w`, Adam's moments `m` and `s`, and `steps`. It has no vocabulary."""

import logging
from pathlib import Path
from typing import Annotated, Any

import jax
import msgspec
import numpy as np
import optax
from numpy.typing import NDArray

from jaxgpt.config import Config, Model, Settings, override, preset
from jaxgpt.data.load import load_dataset
from jaxgpt.data.reading import read_text, tidy
from jaxgpt.data.tokenizers import PIECE_TOKENIZERS, PieceTokenizer
from jaxgpt.engine.progress import Progress
from jaxgpt.errors import UserError
from jaxgpt.exchange.arrays import check_expressible, checked, mismatches
from jaxgpt.model.init import gpt_shapes
from jaxgpt.model.specs import Params
from jaxgpt.runs.directory import RunDirectory
from jaxgpt.runs.run import Run
from jaxgpt.runs.store import store_run
from jaxgpt.storage.checkpoints import Checkpoints, map_named, named
from jaxgpt.training.step import init_state

log = logging.getLogger("jaxgpt")

# Each of our arrays, and the matrices of theirs that stand side by side in it.
NAMES = {
    "token": ["tok"],
    "position": ["pos"],
    "blocks.qkv.weight": ["q", "k", "v"],
    "blocks.project.weight": ["o"],
    "blocks.mlp.up.weight": ["up"],
    "blocks.mlp.up.bias": ["upb"],
    "blocks.mlp.down.weight": ["dn"],
    "blocks.mlp.down.bias": ["dnb"],
    "output.weight": ["out"],
    "output.bias": ["outb"],
}
# The other settings of the model must be the preset's. That has no norm for norm_eps to act on.
FREE = ("vocab_size", "width", "context", "norm_eps")
ADAMS = ("adam", "adamw")

Matrices = dict[str, list[list[float]]]


class Export(msgspec.Struct):
    w: Matrices
    m: Matrices
    s: Matrices
    steps: Annotated[int, msgspec.Meta(ge=0, lt=2**31 - 1)]


def to_params(matrices: Matrices, model: Model) -> Params:
    def ours(name: str, leaf: jax.ShapeDtypeStruct) -> NDArray:
        columns = leaf.shape[-1]
        shape = (leaf.size // columns, columns // len(NAMES[name]))
        parts = [checked(matrices, part, shape) for part in NAMES[name]]
        return np.hstack(parts).reshape(leaf.shape)

    return map_named(ours, gpt_shapes(model))


def to_matrices(params: Params) -> Matrices:
    ours = named(jax.device_get(params))
    matrices: Matrices = {}
    for name, theirs in NAMES.items():
        parts = np.hsplit(ours[name].reshape(-1, ours[name].shape[-1]), len(theirs))
        matrices |= {key: part.tolist() for key, part in zip(theirs, parts, strict=True)}
    return matrices


def read(path: Path, out: Path, changes: Settings) -> Run:
    try:
        export = msgspec.json.decode(path.read_bytes(), type=Export)
        tok, pos = export.w["tok"], export.w["pos"]
        sizes = {"vocab_size": len(tok), "width": len(tok[0]), "context": len(pos)}
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; check the path") from None
    except (msgspec.DecodeError, ValueError, LookupError) as error:
        raise UserError(
            f"{path} is not TinyGPT's export ({error}); for transformers, give the whole folder"
        ) from None
    config = import_config(preset("tinygpt", model=sizes), export.steps, changes)
    params, mu, nu = (to_params(part, config.model) for part in (export.w, export.m, export.s))
    if min(leaf.min() for leaf in jax.tree.leaves(nu)) < 0:
        raise UserError(f"{path} has a negative second moment; export it again")
    text = read_text(config.data.paths[0], config.data.encoding)
    tokenizer = vocabulary(text, config)
    progress = Progress(step=export.steps)
    if type(tokenizer).fit(tidy(text)).pieces != tokenizer.pieces:
        log.warning(
            "Training reads %s without carriage returns, byte-order mark and decomposed accents, "
            "which changes its vocabulary. So this run cannot resume; train on with --init.",
            config.data.path,
        )
        return store_run(out, config, tokenizer, params, progress, source=path.name)
    fresh = init_state(config, params).optimizer
    optimizer = optax.tree.set(fresh, count=np.int32(export.steps), mu=mu, nu=nu)
    dataset = load_dataset(config.data, tokenizer)
    if export.steps and (dataset.valid.targets or dataset.test.targets):
        log.warning("TinyGPT trains on the whole text, so the parts that you hold out are not new.")
    facts: dict[str, Any] = {"data_hash": dataset.digest, "optimizer": optimizer}
    return store_run(out, config, tokenizer, params, progress, source=path.name, **facts)


def import_config(base: Config, steps: int, changes: Settings) -> Config:
    """The run counts as finished, so that training may go on to any later step."""
    if not changes.get("data.path"):
        raise UserError(
            "TinyGPT's JSON holds no vocabulary; name its training text after it, and give "
            "--data.tokenizer word if its unit was the word"
        )
    # TinyGPT trains on the whole text, so no part of it is new to a trained model.
    seen = {"data.valid": 0.0, "data.test": 0.0} if steps else {}
    as_text = {"data.format": "text", "data.separator": ""}  # As TinyGPT reads it.
    config = override(base, {"train.steps": max(steps, 1), **as_text, **seen, **changes})
    for right, rule in (
        (config.model == base.model, "the model's settings come from the file; leave them out"),
        (config.data.tokenizer in PIECE_TOKENIZERS, "set data.tokenizer to char or word"),
        (config.data.mode == "stream", "set data.mode to stream"),
        (config.optim.name in ADAMS, "set optim.name to adam or adamw"),
        (config.train.steps >= steps, f"it has taken {steps} steps; raise train.steps"),
    ):
        if not right:
            raise UserError(f"these settings do not fit TinyGPT: {rule}")
    return config


def vocabulary(text: str, config: Config) -> PieceTokenizer:
    """As the source builds it: from the text as it is."""
    fitted = {name: kind.fit(text) for name, kind in PIECE_TOKENIZERS.items()}
    wanted, tokenizer = config.model.vocab_size, fitted[config.data.tokenizer]
    if tokenizer.vocab_size != wanted:
        fitting = [
            f"--data.tokenizer {name}" for name in fitted if fitted[name].vocab_size == wanted
        ]
        raise UserError(
            f"the model has {wanted} tokens and {config.data.path} has {tokenizer.vocab_size} as "
            f"{tokenizer.kind}s; give {fitting[0] if fitting else 'the text it was trained on'}"
        )
    return tokenizer


def write(run: Run, path: Path) -> None:
    check_expressible(mismatches(run.config.model, preset("tinygpt").model, FREE), "TinyGPT")
    if not isinstance(run.tokenizer, PieceTokenizer) or run.config.data.mode != "stream":
        raise UserError("TinyGPT reads a stream of characters or words; use --format safetensors")
    *trees, steps = adam_state(run)
    w, m, s = map(to_matrices, trees)
    path.write_bytes(msgspec.json.encode(Export(w, m, s, steps)))


def adam_state(run: Run) -> tuple[Params, Params, Params, int]:
    """Weights, moments and step, all from one checkpoint; else those of a fresh optimizer."""
    optim, directory = run.config.optim, RunDirectory(run.path)
    kept_last = run.progress.best_step in (None, run.step) and run.status != "diverged"
    if optim.name in ADAMS and kept_last and directory.resumable:
        moments = jax.eval_shape(lambda p: init_state(run.config, p).optimizer, run.params)
        shapes = {"params": gpt_shapes(run.config.model), "optimizer": moments}
        if found := Checkpoints(directory.checkpoints).load(lambda progress: shapes):
            arrays, [progress] = found
            mu, nu = (optax.tree.get(arrays["optimizer"], name) for name in ("mu", "nu"))
            return arrays["params"], mu, nu, progress.step
    log.warning("The kept model has no Adam moments, so the export starts from step 0 without.")
    zeros = jax.tree.map(np.zeros_like, run.params)
    return run.params, zeros, zeros, 0
