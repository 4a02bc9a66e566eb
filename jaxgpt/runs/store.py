"""Making a run directory of a model that was trained somewhere else."""

import contextlib
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import optax
from numpy.typing import NDArray

from jaxgpt.config import Config, anchor_paths, override
from jaxgpt.data.tokenizers import Tokenizer
from jaxgpt.engine import replay
from jaxgpt.engine.progress import Fingerprint, Progress
from jaxgpt.errors import UserError
from jaxgpt.model.init import check_shapes
from jaxgpt.model.specs import Params
from jaxgpt.parts import model_parts, pinned, with_options
from jaxgpt.runs.directory import RunDirectory
from jaxgpt.runs.run import Run
from jaxgpt.storage.checkpoints import Checkpoints
from jaxgpt.storage.files import PARTIAL, sync, writing


def check_vacant(path: Path) -> None:
    with writing(path):
        if path.is_file() or (path.is_dir() and any(path.iterdir())):
            raise UserError(f"{path} already exists; choose another --out, or remove it")


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A name to make a file or folder under. It becomes `path` once whole, replacing nothing."""
    check_vacant(path)
    final = path.resolve()
    stage = final.parent / f".{uuid.uuid4().hex}{PARTIAL}"
    with writing(path):
        stage.mkdir(parents=True)
        try:
            yield (draft := stage / final.name)
            for made in stage.rglob("*"):
                sync(made)
            check_vacant(path)
            draft.replace(final)
            sync(final.parent)
        finally:
            shutil.rmtree(stage, ignore_errors=True)


def store_run(
    out: str | Path,
    config: Config,
    tokenizer: Tokenizer,
    params: Params,
    progress: Progress | None = None,
    *,
    data_hash: str | None = None,
    known: NDArray | None = None,
    optimizer: optax.OptState | None = None,
    **origin: Any,
) -> Run:
    """Write a new run whose kept model is `params`. `origin` goes into its manifest.

    `data_hash` and `known` are the dataset's; without them the run has no splits of its own.
    Only with `optimizer`, the optax state that goes with `params`, can `train` resume it.
    """
    progress, model = progress or Progress(), pinned(config.model)
    if progress.fingerprint and not progress.signature:
        signer = replay.signer(model, min(model.context, replay.MAX_SIGNATURE))
        progress.signature = replay.sign(params, signer, progress)
    arrays: dict[str, Any] = {"params" if progress.best_step is None else "best": params}
    if optimizer is not None:
        arrays |= {"params": params, "optimizer": optimizer}
    origin |= {"data_hash": data_hash, "resumable": optimizer is not None}
    with staged(Path(out)) as draft:
        draft.mkdir()
        directory = RunDirectory(draft)
        directory.create(config, tokenizer, known, origin)
        Checkpoints(directory.checkpoints).save(arrays, [progress])
    return Run(Path(out), config, tokenizer, jax.device_put(params), progress, model)


def save(params: Params, config: Config, tokenizer: Tokenizer, out: str | Path) -> Run:
    """Store the result of a loop of one's own as a run, to sample, score, export or fine-tune."""
    config = with_options(override(config, anchor_paths(config, Path.cwd())))
    if tokenizer.vocab_size != config.model.vocab_size:
        raise UserError(
            f"the tokenizer has {tokenizer.vocab_size} tokens and the model "
            f"{config.model.vocab_size}; give the tokenizer that it was trained with"
        )
    check_shapes(params, config.model)
    parts = replay.plugins(model_parts(pinned(config.model)))
    progress = Progress(config.train.steps, fingerprint=Fingerprint(replay.code_hash(), parts, []))
    params = jax.tree.map(lambda leaf: jax.numpy.asarray(leaf, "float32"), params)
    return store_run(out, config, tokenizer, params, progress, source="jaxgpt.save")
