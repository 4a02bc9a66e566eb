"""Training with checkpoints, for a run and for a cohort alike."""

import time
from collections.abc import Callable

from jaxgpt.training.loop import Stretch, Trainer

SAVE_SECONDS = 30
# Saving by the clock takes at most about a twentieth of the time.
WORK_PER_SAVE = 20


def train_and_save(
    trainer: Trainer,
    until: int,
    record: Callable[[Stretch], None],
    save: Callable[[], None],
    heard: list[int],
) -> bool:
    """Train until step `until` or a signal, saving on the way. The last save is the caller's.

    Gives whether a signal came, to any of the processes that share the run.
    """
    every, due = trainer.config.train.save_every, time.monotonic() + SAVE_SECONDS
    agree = trainer.layout.agree
    for stretch in trainer.run(until):
        record(stretch)
        if number := int(agree(heard[0] if heard else 0)):
            heard.append(number)
            return True
        wanted = trainer.step % every == 0 if every else agree(time.monotonic() > due)
        if wanted and trainer.step < until:
            began = time.monotonic()
            save()
            now = time.monotonic()
            due = now + max(SAVE_SECONDS, WORK_PER_SAVE * (now - began))
    return False
