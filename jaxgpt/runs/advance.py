"""Taking a run's steps, with all that a single run adds: a progress bar, kept weights, a trace."""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path

import jax

from jaxgpt.accel import hosts
from jaxgpt.bars import Bar
from jaxgpt.engine.progress import Stretch
from jaxgpt.engine.replay import sign
from jaxgpt.runs.directory import RunDirectory
from jaxgpt.runs.driver import Driver
from jaxgpt.runs.longer import decay_start
from jaxgpt.storage.checkpoints import Checkpoints

# A trace of a whole run would be too large to open.
PROFILED_STRETCHES = 3


def tracing(folder: Path) -> contextlib.AbstractContextManager:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    return jax.profiler.trace(folder, create_perfetto_trace=True, profiler_options=options)


def advance(
    driver: Driver,
    directory: RunDirectory,
    until: int,
    signals: list[int],
    callback: Callable[[], object],
    quiet: bool,
    profile: bool,
) -> None:
    """Every process calls this; only the leader writes."""
    trainer, leader = driver.trainer, hosts.is_leader()
    [progress], began_at = trainer.progress, trainer.step
    hidden = quiet or not leader or progress.step >= until
    bar = Bar(total=until, initial=progress.step, unit="step", disable=hidden)
    trace, stretches, enough = contextlib.ExitStack(), 0, False

    def observe(stretch: Stretch) -> object:
        nonlocal stretches, enough
        if (stretches := stretches + 1) == PROFILED_STRETCHES:
            trace.close()
        loss, speed = stretch.metrics["loss"].mean(), progress.tokens_per_second
        bar.set_postfix_str(f"loss {loss:.4f}, {speed:,.0f} tokens/s", refresh=False)
        bar.update(progress.step - bar.n)
        if (every := trainer.config.train.keep_every) and not stretch.last % every:
            keep_weights(driver, directory, stretch)
        return (enough := bool(callback()))

    def sign_kept() -> None:
        if progress.step > began_at:
            progress.signature = sign(trainer.kept, trainer.validate, progress)

    with bar, trace:
        if profile and leader:
            trace.enter_context(tracing(directory.path / "profile"))
        stopped, pause = False, decay_start(trainer.config)
        if pause is not None and began_at <= pause <= until:
            stopped = driver.run(pause, signals, observe, sign_kept)
            if trainer.step == pause:
                sign_kept()
                Driver(trainer, Checkpoints(directory.before_decay), driver.history).save()
        if not (stopped or trainer.layout.agree(enough)):
            stopped = driver.run(until, signals, observe, sign_kept)
    if progress.valid_loss is None and not stopped:
        scores = {name: float(value) for name, [value] in trainer.scores(trainer.kept).items()}
        progress.set_scores(scores if math.isfinite(scores["loss"]) else {})
    sign_kept()
    driver.save()


def keep_weights(driver: Driver, directory: RunDirectory, stretch: Stretch) -> None:
    trainer = driver.trainer
    if trainer.step == stretch.last:
        progress = trainer.latest_progress(stretch)
        progress.signature = sign(trainer.state.params, trainer.validate, progress)
        arrays = {"params": trainer.state.params}
        Checkpoints(directory.weights(trainer.step)).save(arrays, [progress])
