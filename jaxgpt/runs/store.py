"""Making a run directory of a model that was trained somewhere else."""

import contextlib
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from numpy.typing import NDArray

from jaxgpt.config import Config
from jaxgpt.data.tokenizers import Tokenizer
from jaxgpt.errors import UserError
from jaxgpt.model.specs import Params
from jaxgpt.runs.checkpoints import Checkpoints
from jaxgpt.runs.directory import RunDirectory
from jaxgpt.runs.files import PARTIAL, sync, writing
from jaxgpt.runs.run import Run
from jaxgpt.training.loop import Progress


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
    optimizer: Any = None,
    **origin: Any,
) -> Run:
    """Write a new run whose kept model is `params`. `origin` goes into its manifest.

    `data_hash` and `known` are the dataset's; without them the run has no splits of its own.
    Only with `optimizer`, the optax state that goes with `params`, can `train` resume it.
    """
    progress = progress or Progress()
    arrays: dict[str, Any] = {"params" if progress.best_step is None else "best": params}
    if optimizer is not None:
        arrays |= {"params": params, "optimizer": jax.tree.leaves(optimizer)}
    origin |= {"data_hash": data_hash, "resumable": optimizer is not None}
    with staged(Path(out)) as draft:
        draft.mkdir()
        directory = RunDirectory(draft)
        directory.create(config, tokenizer, known, origin)
        Checkpoints(directory.checkpoints).save(arrays, [progress])
    return Run(Path(out), config, tokenizer, jax.device_put(params), progress)
