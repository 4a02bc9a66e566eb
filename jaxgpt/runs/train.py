"""Training a run in its directory, from the start or from where it stopped."""

import logging
import math
from pathlib import Path
from typing import Any

from tqdm import tqdm

from jaxgpt.config import Config, anchor_paths, override
from jaxgpt.data.dataset import Dataset, load_dataset
from jaxgpt.errors import UserError
from jaxgpt.runs.checkpoints import Checkpoints
from jaxgpt.runs.configure import configure
from jaxgpt.runs.directory import MANIFEST, RunDirectory, essentials
from jaxgpt.runs.files import fresh_directory, own
from jaxgpt.runs.interrupts import Interrupted, deferred_signals
from jaxgpt.runs.run import Run
from jaxgpt.runs.saving import train_and_save
from jaxgpt.sampling.text import encode_prompt
from jaxgpt.training.loop import Stretch, Trainer

log = logging.getLogger("jaxgpt")


def train(
    config: Config | str | Path | None = None,
    out: str | Path | None = None,
    *,
    stop_at: int | None = None,
    quiet: bool = False,
) -> Run:
    """Train a config, or a file with the preset that suits it. The same `out` resumes.

    Without `out`, the run gets a new directory under `runs/`. A progress bar shows on a terminal
    unless `quiet`.
    """
    config = config if isinstance(config, Config) else configure(config)
    config = override(config, anchor_paths(config, Path.cwd()))
    if stop_at is not None and stop_at < 0:
        raise UserError(f"cannot stop at step {stop_at}; give 0 or more")
    # All that can be wrong with the input shows here, before anything is written.
    dataset = load_dataset(config.data)
    config = override(config, {"model.vocab_size": dataset.tokenizer.vocab_size})
    encode_prompt(config.sample.prompt, dataset.tokenizer, config)
    trainer = Trainer([config], dataset)
    trainer.blank()
    origin = {"data_hash": dataset.digest}

    label = Path(config.data.path or "names").stem[:40]
    directory = RunDirectory(Path(out) if out else fresh_directory(Path("runs"), label))
    with own(directory.path, MANIFEST, "run"), deferred_signals() as heard:
        checkpoints = Checkpoints(directory.checkpoints)
        if directory.config_file.exists():
            check_same(directory, config, origin)
            if directory.config() != config:
                directory.write_config(config)
        else:
            directory.create(config, dataset.tokenizer, dataset.known, origin)
        if not checkpoints.resume(trainer):
            trainer.begin()
        until = config.train.steps if stop_at is None else min(stop_at, config.train.steps)
        describe(trainer, dataset, until)
        advance(trainer, directory, checkpoints, until, heard, quiet)
        if heard:
            raise Interrupted(
                f"Saved at step {trainer.step}. To go on, repeat with --out {directory.path}",
                heard[0],
            )
    return Run(directory.path, config, dataset.tokenizer, trainer.kept, trainer.progress[0])


def check_same(directory: RunDirectory, config: Config, origin: dict[str, Any]) -> None:
    """A run goes on only as the experiment that it began as."""
    manifest = directory.manifest()
    old, new = essentials(directory.config()), essentials(config)
    if config.optim.schedule == "constant" and new["train.steps"] > old["train.steps"]:
        old["train.steps"] = new["train.steps"]
    changes = [
        f"{key} was {old[key]!r} and is now {new[key]!r}" for key in new if old[key] != new[key]
    ]
    if manifest["data_hash"] != origin["data_hash"]:
        changes.insert(0, "the data or its tokenizer has changed")
    if changes:
        more = f" and {len(changes) - 4} more" if len(changes) > 4 else ""
        raise UserError(
            f"{directory.path} holds another run ({'; '.join(changes[:4])}{more}); repeat its "
            "settings to resume it, or choose another --out"
        )


def describe(trainer: Trainer, dataset: Dataset, until: int) -> None:
    if 0 < trainer.step < until and trainer.alive:
        log.info("Resuming from step %d.", trainer.step)
    if not dataset.valid.targets:
        log.warning("The validation split is empty, so there is no validation loss.")


def advance(
    trainer: Trainer,
    directory: RunDirectory,
    checkpoints: Checkpoints,
    until: int,
    heard: list[int],
    quiet: bool,
) -> None:
    [progress] = trainer.progress
    directory.rewind_metrics(progress.step)
    hidden = quiet or progress.step >= until or None  # None: only on a terminal.
    bar = tqdm(total=until, initial=progress.step, unit="step", disable=hidden, leave=False)

    def record(stretch: Stretch) -> None:
        directory.append_metrics(stretch, progress.step)
        speed = progress.tokens / progress.seconds
        bar.set_postfix_str(f"loss {stretch.loss.mean():.4f}, {speed:,.0f} tokens/s", refresh=False)
        bar.update(progress.step - bar.n)

    def save() -> None:
        directory.sync_metrics()
        checkpoints.save(trainer.snapshot(), trainer.progress)

    with bar:
        train_and_save(trainer, until, record, save, heard)
    if progress.valid_loss is None and not heard:
        loss = float(trainer.validate(trainer.kept))
        progress.valid_loss = loss if math.isfinite(loss) else None
    save()
