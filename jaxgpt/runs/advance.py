"""Taking a run's steps: metrics, checkpoints and the progress bar."""

import contextlib
import math
from pathlib import Path

import jax
from tqdm import tqdm

from jaxgpt.runs.checkpoints import Checkpoints
from jaxgpt.runs.directory import RunDirectory
from jaxgpt.runs.saving import train_and_save
from jaxgpt.training import hosts
from jaxgpt.training.loop import Stretch, Trainer

# A trace of a whole run would be too large to open.
PROFILED_STRETCHES = 3


def tracing(folder: Path) -> contextlib.AbstractContextManager:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    return jax.profiler.trace(folder, create_perfetto_trace=True, profiler_options=options)


def advance(
    trainer: Trainer,
    directory: RunDirectory,
    checkpoints: Checkpoints,
    until: int,
    heard: list[int],
    quiet: bool,
    profile: bool,
) -> None:
    """Every process calls this; only the leader writes."""
    [progress], leader = trainer.progress, hosts.is_leader()
    if leader:
        directory.rewind_metrics(progress.step)
    hidden = quiet or not leader or progress.step >= until or None  # None: only on a terminal.
    bar = tqdm(total=until, initial=progress.step, unit="step", disable=hidden, leave=False)
    trace, stretches = contextlib.ExitStack(), 0

    def record(stretch: Stretch) -> None:
        nonlocal stretches
        if (stretches := stretches + 1) == PROFILED_STRETCHES:
            trace.close()
        if leader:
            directory.append_metrics(stretch, progress.step)
        speed = progress.tokens_per_second
        bar.set_postfix_str(f"loss {stretch.loss.mean():.4f}, {speed:,.0f} tokens/s", refresh=False)
        bar.update(progress.step - bar.n)

    def save() -> None:
        if leader:
            directory.sync_metrics()
        checkpoints.save(trainer.snapshot(), trainer.progress)
        hosts.meet()

    with bar, trace:
        if profile and leader:
            trace.enter_context(tracing(directory.path / "profile"))
        stopped = train_and_save(trainer, until, record, save, heard)
    if progress.valid_loss is None and not stopped:
        loss = float(trainer.validate(trainer.kept))
        progress.valid_loss = loss if math.isfinite(loss) else None
    save()
