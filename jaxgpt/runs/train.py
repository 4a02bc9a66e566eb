"""Training a run in its directory, from the start or from where it stopped."""

import contextlib
import logging
from pathlib import Path
from typing import Any

import jax

from jaxgpt.config import Config, anchor_paths, flatten, override
from jaxgpt.data.dataset import Dataset, load_dataset
from jaxgpt.data.tokenizers import Tokenizer
from jaxgpt.errors import UserError
from jaxgpt.model.specs import Params
from jaxgpt.plugins import plugin_digest
from jaxgpt.runs.advance import advance
from jaxgpt.runs.checkpoints import Checkpoints
from jaxgpt.runs.configure import configure
from jaxgpt.runs.directory import MANIFEST, RunDirectory, essentials
from jaxgpt.runs.files import fresh_directory, own
from jaxgpt.runs.finetune import check_inherited, shorten, summary, weights_hash
from jaxgpt.runs.interrupts import Interrupted, deferred_signals
from jaxgpt.runs.run import Run, load
from jaxgpt.sampling.text import encode_prompt
from jaxgpt.training import hosts
from jaxgpt.training.loop import Trainer
from jaxgpt.training.placement import Layout

log = logging.getLogger("jaxgpt")


def train(
    config: Config | str | Path | None = None,
    out: str | Path | None = None,
    *,
    init: str | Path | None = None,
    stop_at: int | None = None,
    quiet: bool = False,
    profile: bool = False,
) -> Run:
    """Train a config, or a file with the preset that suits it. The same `out` resumes.

    Without `out`, the run gets a new directory under `runs/`. A progress bar shows on a terminal
    unless `quiet`. With `init`, training starts from that run's kept model and a fresh optimizer.
    `profile` writes a JAX trace of the first steps into the run directory.
    """
    config = config if isinstance(config, Config) else configure(config, init=init)
    config = override(config, anchor_paths(config, Path.cwd()))
    if stop_at is not None and stop_at < 0:
        raise UserError(f"cannot stop at step {stop_at}; give 0 or more")
    # All that can be wrong with the input shows here, before anything is written.
    tokenizer, params, origin = starting_point(config, init)
    dataset = load_dataset(config.data, tokenizer)
    config = override(config, {"model.vocab_size": dataset.tokenizer.vocab_size})
    encode_prompt(config.sample.prompt, dataset.tokenizer, config)
    trainer = Trainer([config], dataset, Layout.of(config.train, config.model, dataset.train))
    trainer.blank()
    origin |= {"data_hash": dataset.digest, "plugin_hash": plugin_digest(config)}

    if not out:
        hosts.need_out()
        out = fresh_directory(Path("runs"), Path(config.data.path or "names").stem[:40])
    directory, leader = RunDirectory(Path(out)), hosts.is_leader()
    claim = own(directory.path, MANIFEST, "run") if leader else contextlib.nullcontext()
    with claim, deferred_signals() as heard:
        checkpoints = Checkpoints(directory.checkpoints)
        if leader and directory.config_file.exists():
            check_same(directory, config, origin)
            if directory.config() != config:
                directory.write_config(config)
        elif leader:
            directory.create(config, dataset.tokenizer, dataset.known, origin)
        hosts.meet()
        if not checkpoints.resume(trainer):
            trainer.begin(params)
        del params  # The trainer has its own copy.
        until = config.train.steps if stop_at is None else min(stop_at, config.train.steps)
        describe(trainer, dataset, until)
        advance(trainer, directory, checkpoints, until, heard, quiet, profile)
        if heard:
            raise Interrupted(
                f"Saved at step {trainer.step}. To go on, repeat with --out {directory.path}",
                heard[0],
            )
    kept = jax.device_put(trainer.layout.fetch(trainer.kept))
    return Run(directory.path, config, dataset.tokenizer, kept, trainer.progress[0])


def starting_point(
    config: Config, init: str | Path | None
) -> tuple[Tokenizer | None, Params | None, dict[str, Any]]:
    """The tokenizer and parameters that `init` hands down, and what the manifest says of it."""
    if init is None:
        return None, None, {}
    parent = load(init)
    check_inherited(flatten(config), parent.config, init)
    origin = {"init": str(parent.path.resolve()), "init_hash": weights_hash(parent.params)}
    return parent.tokenizer, shorten(parent.params, config.model.context), origin


def check_same(directory: RunDirectory, config: Config, origin: dict[str, Any]) -> None:
    """A run goes on only as the experiment that it began as."""
    manifest = directory.manifest()
    if not manifest.get("resumable", True):
        raise UserError(
            f"{directory.path} holds a model without its optimizer's state, so it cannot resume; "
            f"train on from it with --init {directory.path} and another --out"
        )
    old, new = essentials(directory.config()), essentials(config)
    old["train.accumulate"] = new["train.accumulate"]  # A smaller machine may need more passes.
    if config.optim.schedule == "constant" and new["train.steps"] > old["train.steps"]:
        old["train.steps"] = new["train.steps"]
    changes = [
        f"{key} was {old[key]!r} and is now {new[key]!r}" for key in new if old[key] != new[key]
    ]
    if manifest["data_hash"] != origin["data_hash"]:
        changes.insert(0, "the data or its tokenizer has changed")
    if manifest.get("init_hash") != origin.get("init_hash"):
        began = f"the weights then in {manifest['init']}" if "init" in manifest else "no other run"
        changes.insert(0, f"--init differs: it began from {began}")
    traced_on = (manifest["versions"]["jax"], manifest["devices"][0])
    comparable = traced_on == (jax.__version__, jax.devices()[0].device_kind)
    if not changes and comparable and manifest.get("plugin_hash", "") != origin["plugin_hash"]:
        changes.append("a plugin's code has changed")
    if changes:
        raise UserError(
            f"{directory.path} holds another run ({summary(changes)}); repeat its "
            "settings to resume it, or choose another --out"
        )


def describe(trainer: Trainer, dataset: Dataset, until: int) -> None:
    if 0 < trainer.step < until and trainer.alive:
        log.info("Resuming from step %d.", trainer.step)
    if not dataset.valid.targets:
        log.warning("The validation split is empty, so there is no validation loss.")
