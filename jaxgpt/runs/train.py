"""Training a run in its directory, from the start or from where it stopped."""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxgpt.accel import hosts
from jaxgpt.accel.placement import Layout
from jaxgpt.config import Config, anchor_paths, override
from jaxgpt.data.batches import Shape
from jaxgpt.data.dataset import Dataset
from jaxgpt.data.downloads import asking_once
from jaxgpt.data.load import load_dataset
from jaxgpt.data.objects import PythonData, as_files
from jaxgpt.data.reading import FROM_PYTHON
from jaxgpt.engine.budget import for_dataset, step_flops
from jaxgpt.engine.leaks import check_for_leaks
from jaxgpt.engine.trainer import Trainer, run_length
from jaxgpt.errors import UserError, exhaustion_explained
from jaxgpt.model.specs import Params
from jaxgpt.parts import resolved, with_options
from jaxgpt.runs.advance import advance
from jaxgpt.runs.configure import configure, resumable
from jaxgpt.runs.directory import MANIFEST, RunDirectory, differences, summary
from jaxgpt.runs.driver import Driver, Stale
from jaxgpt.runs.finetune import starting_point
from jaxgpt.runs.history import MetricsFile
from jaxgpt.runs.longer import branch_point, check_longer, take_over
from jaxgpt.runs.own_data import keep_data
from jaxgpt.runs.run import Run
from jaxgpt.sampling.text import compile_sampler, encode_prompt
from jaxgpt.storage.arrays import import_orbax
from jaxgpt.storage.checkpoints import Checkpoints
from jaxgpt.storage.files import fresh_directory, own
from jaxgpt.storage.signals import Interrupted, deferred_signals

log = logging.getLogger("jaxgpt")


@asking_once()
@exhaustion_explained()
def train(
    config: Config | str | Path | Sequence[str | Path] | None = None,
    out: str | Path | None = None,
    *,
    data: PythonData | None = None,
    init: str | Path | None = None,
    from_run: str | Path | None = None,
    stop_at: int | None = None,
    callback: Callable[[Run], object] | None = None,
    quiet: bool = False,
    profile: bool = False,
) -> Run:
    """Train a config, or a file with the preset that suits it. The same `out` resumes.

    Without `out`, the run gets a new directory under `runs/`. With `init`, training starts from
    that run's kept model and a fresh optimizer. About twice a second, and at each evaluation,
    `callback` gets the run with its latest weights; a true result saves and stops it. A progress
    bar shows on a terminal or in a notebook unless `quiet`. `profile` traces the first steps.

    With `from_run`, `config` is that run's with more steps or a larger budget, and training goes
    on with that run's optimizer. Under `wsd` the result is that of a run planned so long.

    `data` takes the place of a file, and the run keeps it: a list of strings, a list of (prompt,
    answer) pairs, an array of ids, or a dict of those under `train`, `valid` and `test`.
    """
    if data is not None:
        if not isinstance(config, Config | None):
            raise UserError("give a file or data=, not both")
        with as_files(data) as own_files:
            if config is None:
                config = configure(None, own_files, init=init, from_run=from_run, out=out)
            return train(
                override(config, own_files),
                out,
                init=init,
                from_run=from_run,
                stop_at=stop_at,
                callback=callback,
                quiet=quiet,
                profile=profile,
            )
    if init is not None and from_run is not None:
        raise UserError("--from keeps a run's optimizer and --init starts a new one; give only one")
    if from_run is not None and out and Path(out).resolve() == Path(from_run).resolve():
        raise UserError(f"--from leaves {from_run} as it is; give the longer run another --out")
    if not isinstance(config, Config):
        config = configure(config, init=init, from_run=from_run, out=out)
    config = with_options(override(config, anchor_paths(config, Path.cwd())))
    if stop_at is not None and stop_at < 0:
        raise UserError(f"cannot stop at step {stop_at}; give 0 or more")
    if out and (kept := RunDirectory(Path(out)).kept_format_1_settings(config)):
        log.info("This run keeps the settings that it began with: %s.", str(kept).strip("{}"))
        config = override(config, kept)
    # All that can be wrong with the input shows here, before anything is written.
    parent, source = None if from_run is None else resumable(from_run), from_run or out
    tokenizer, params, origin = starting_point(config, init, source)
    old = bool(source) and RunDirectory(Path(source or "")).began_in_format_1()
    dataset = load_dataset(config, tokenizer, any_lines=old)
    config = for_dataset(config, dataset)
    encode_prompt(config.sample.prompt, dataset.tokenizer, config)
    Shape.of(dataset.test, config.model.context)  # Its examples must fit too.
    computed = resolved(config)
    layout = Layout.of(config.train, computed.model, dataset.train)
    trainer = Trainer([computed], dataset, layout, run_length(computed, dataset))
    check_for_leaks(trainer)
    origin |= {"data_hash": dataset.digest, "step_flops": step_flops(config, dataset)}
    origin |= check_longer(parent, config, dataset.digest) if parent else {}
    origin |= {"began_in_format": 1} if parent and old else {}
    begun = out and Checkpoints(RunDirectory(Path(out)).checkpoints).names()
    earlier = branch_point(parent, trainer, dataset) if parent and not begun else None

    if not out:
        hosts.need_out()
        source = Path(next(iter(config.data.paths), config.data.task or "names"))
        name = "data" if FROM_PYTHON.fullmatch(source.name) else source.stem[:40]
        out = fresh_directory(Path("runs"), name)
    directory, leader = RunDirectory(Path(out)), hosts.is_leader()
    placed = override(config, keep_data(config, directory.path, copy=False))
    until = config.train.steps if stop_at is None else min(stop_at, config.train.steps)

    def as_run(params: Params) -> Run:
        # A copy, because the next stretch writes over the trainer's own arrays.
        params = jax.device_put(trainer.layout.fetch(params), may_alias=False)
        progress = copy.copy(trainer.progress[0])
        valid = dataset.valid if config.data.has_answers else None
        return Run(
            directory.path, placed, dataset.tokenizer, params, progress, computed.model, valid
        )

    def report() -> object:
        return callback and callback(as_run(trainer.state.params))

    claim = own(directory.path, MANIFEST, "run") if leader else contextlib.nullcontext()
    with claim, deferred_signals() as signals:
        checkpoints = Checkpoints(directory.checkpoints)
        if leader and directory.config_file.exists():
            check_same(directory, config, origin)
        elif leader:
            directory.create(config, dataset.tokenizer, dataset.known, origin)
        keep_data(config, directory.path, copy=leader)  # The data may have had a file before.
        hosts.meet()
        driver = Driver(trainer, checkpoints, MetricsFile(directory.path, writes=leader))
        driver.meanwhile = [
            trainer.validate.compile,
            import_orbax,
            functools.partial(compile_sampler, dataset.tokenizer, computed),
        ]
        if parent and earlier:
            take_over(driver, directory, earlier, parent)
        del earlier
        begin(driver, directory, placed, until, params)
        del params  # The trainer has its own copy.
        describe(trainer, dataset, until)
        advance(driver, directory, until, signals, report, quiet, profile)
        if signals:
            raise Interrupted(
                f"Saved at step {trainer.step}. To go on, repeat with --out {directory.path}",
                signals[0],
            )
    return as_run(trainer.kept)


def begin(
    driver: Driver, directory: RunDirectory, config: Config, until: int, params: Params | None
) -> None:
    if (parent := directory.manifest().get("from")) and not driver.checkpoints.names():
        raise UserError(f"{directory.path} has no checkpoint yet; repeat with --from {parent}")
    try:
        driver.start(until, params, fresh_start="init" not in directory.manifest())
    except Stale as cause:
        raise UserError(
            f"{directory.path} holds another run: {cause} since it was trained; undo that to "
            "resume it, or choose another --out"
        ) from None
    hosts.meet()
    if hosts.is_leader():
        directory.update(config)


def check_same(directory: RunDirectory, config: Config, origin: dict[str, Any]) -> None:
    """A run goes on only as the experiment that it began as."""
    manifest, before = resumable(directory.path).manifest(), directory.config()
    if config.optim.schedule == "constant" and config.train.steps > before.train.steps:
        before = override(before, {"train.steps": config.train.steps})
    changes = differences(before, config)
    if "from" in origin and manifest.get("from_steps") != origin["from_steps"]:
        changes.insert(0, f"it did not go on from {origin['from']}")
    if manifest["data_hash"] != origin["data_hash"]:
        changes.insert(0, "the data or its tokenizer has changed")
    if manifest.get("init_hash") != origin.get("init_hash"):
        began = f"the weights then in {manifest['init']}" if "init" in manifest else "no other run"
        changes.insert(0, f"--init differs: it began from {began}, and resumes without --init")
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
