"""Training a run for longer, in a new directory that takes over its state and its history."""

import logging
import math
import shutil
from typing import Any

import numpy as np

from jaxgpt.accel import hosts
from jaxgpt.config import Config, override
from jaxgpt.data.dataset import Dataset
from jaxgpt.engine import replay
from jaxgpt.engine.trainer import Trainer
from jaxgpt.errors import UserError
from jaxgpt.runs.directory import RunDirectory, differences, summary
from jaxgpt.runs.driver import Driver, Stale
from jaxgpt.runs.history import MetricsFile
from jaxgpt.runs.run import load
from jaxgpt.storage.checkpoints import Checkpoints

log = logging.getLogger("jaxgpt")


def decay_start(config: Config) -> int | None:
    """Under `wsd`, a number of steps that every longer run takes at the same rates."""
    optim, steps = config.optim, config.train.steps
    stable = math.floor((1 - optim.decay_share) * (steps - optim.warmup))
    return min(optim.warmup + stable, steps - 1) if optim.schedule == "wsd" else None


def check_longer(parent: RunDirectory, config: Config, data_hash: str) -> dict[str, Any]:
    """What the new run's manifest says of `parent`, whose experiment it must go on with."""
    earlier, manifest = parent.config(), parent.manifest()
    if config.train.steps <= (steps := earlier.train.steps):
        raise UserError(
            f"{parent.path} has {steps:,} steps and the new run would have {config.train.steps:,}; "
            "give the new total as a higher train.steps, or as a budget"
        )
    if changes := differences(earlier, override(config, {"train.steps": steps})):
        raise UserError(
            f"--from keeps the settings of {parent.path} ({summary(changes)}); leave those out, "
            "or fine-tune with --init"
        )
    if manifest["data_hash"] != data_hash:
        raise UserError(f"{parent.path} was trained on other data; restore it, or use --init")
    return {"from": str(parent.path.resolve()), "from_steps": steps}


def branch_point(parent: RunDirectory, trainer: Trainer, dataset: Dataset) -> Trainer:
    """A trainer at the state of `parent` from which `trainer` is to go on."""
    config, ended = parent.config(), load(parent.path).progress
    if not ended.running:
        fate = "reached its train.target" if ended.diverged_at is None else "diverged"
        raise UserError(f"{parent.path} {fate}, so it has ended; use --init, or train anew")
    start, stable = decay_start(config), Checkpoints(parent.before_decay)
    decayed = start is not None and ended.step > start
    checkpoints = stable if decayed and stable.names() else Checkpoints(parent.checkpoints)
    # The replay that checks today's code must follow the parent's own schedule.
    own = override(config, {"train.accumulate": trainer.config.train.accumulate})
    earlier = Trainer([own], dataset, trainer.layout)
    driver = Driver(earlier, checkpoints, MetricsFile(parent.path, writes=False))
    try:
        driver.start(until=0, fresh_start="init" not in parent.manifest())
    except Stale as change:
        raise UserError(f"{change} since {parent.path} was trained; undo that") from None
    if cause := departure(config, trainer.config, dataset, earlier.step):
        log.warning("The result will differ from a run planned this long, since %s.", cause)
    return earlier


def departure(short: Config, long: Config, dataset: Dataset, taken: int) -> str | None:
    """Why the first steps of the short run are not those of the long one, if they are not."""
    schedule, start = short.optim.schedule, decay_start(short)
    if start is None and schedule != "constant":
        return f"its rate has already fallen under the {schedule} schedule (wsd avoids that)"
    if start is not None and taken > start:
        return "no checkpoint was kept from before the rate fell"
    if task := dataset.task:
        for step in {taken // 2**halvings for halvings in range(taken.bit_length())}:
            inputs = (task.whole_step(config, step).inputs for config in (short, long))
            if not np.array_equal(*inputs):
                return "the task's curriculum follows the length of the run"
    return None


def take_over(
    driver: Driver, directory: RunDirectory, earlier: Trainer, parent: RunDirectory
) -> None:
    """Give a new run its first checkpoint. That is written last, so a kill loses nothing."""
    trainer, history = driver.trainer, MetricsFile(parent.path)
    if hosts.is_leader():
        if history.path.exists():
            shutil.copyfile(history.path, MetricsFile(directory.path).path)
        driver.history.rewind(earlier.step)
        for step in parent.kept_steps():
            if step <= earlier.step:
                shutil.copytree(parent.weights(step), directory.weights(step), dirs_exist_ok=True)
    hosts.meet()
    [earlier.progress[0].fingerprint] = replay.fingerprints(trainer, driver.rehearsals)
    Driver(earlier, driver.checkpoints, driver.history).save()
