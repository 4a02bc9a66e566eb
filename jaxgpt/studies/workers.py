"""Training cohorts side by side: a thread for each device, or for each core of a CPU."""

import contextlib
import queue
import signal
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait

import jax

from jaxgpt.accel import hosts, memory
from jaxgpt.accel.placement import Capacity
from jaxgpt.accel.programs import MAX_PROGRAMS
from jaxgpt.bars import Bar
from jaxgpt.engine.replay import Rehearsals
from jaxgpt.studies.cohort import CohortFolder
from jaxgpt.studies.plan import run_bytes

# `with jax.NAME(...)` holds for one thread, so the workers must enter it again.
THREAD_OPTIONS = ("default_prng_impl", "threefry_partitionable", "default_matmul_precision")
PROGRAMS_PER_COHORT = 4


def workers_per_device(folders: Sequence[CohortFolder], capacity: Capacity) -> int:
    def estimate(folder: CohortFolder) -> int:
        return folder.cohort.size * run_bytes(folder.resolved, folder.dataset)

    distinct = {folder.cohort.program(): folder for folder in folders}.values()
    largest, workers = max(distinct, key=estimate), capacity.workers_per_device
    if len(distinct) > MAX_PROGRAMS // PROGRAMS_PER_COHORT:
        workers = min(workers, MAX_PROGRAMS // PROGRAMS_PER_COHORT)
    needed = estimate(largest)
    if memory.may_not_fit(workers * needed):
        needed = max(needed, largest.driver(Rehearsals()).trainer.step_bytes())
    return max(min(workers, memory.available_bytes() // (2 * needed)), 1)


def train_cohorts(
    folders: Sequence[CohortFolder],
    capacity: Capacity,
    signals: list[int],
    rehearsals: Rehearsals,
    quiet: bool,
) -> None:
    idle: queue.SimpleQueue = queue.SimpleQueue()
    for device in capacity.devices * (workers_per_device(folders, capacity) if folders else 1):
        idle.put(device)
    total = sum(len(f.cohort.members) * f.resolved.train.steps for f in folders)
    hidden = quiet or not hosts.is_leader() or not total
    bar = Bar(total=total, unit="step", unit_scale=True, disable=hidden)
    options = {name: jax.config.values[f"jax_{name}"] for name in THREAD_OPTIONS}

    def work(folder: CohortFolder) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(idle.put, device := idle.get())
            # Naming the only device would keep the main thread from using the workers' programs.
            place = {"default_device": device} if len(capacity.devices) > 1 else {}
            for name, value in (options | place).items():
                stack.enter_context(getattr(jax, name)(value))
            if not signals:
                folder.train(signals, bar.update, rehearsals)

    with bar, ThreadPoolExecutor(idle.qsize()) as pool:
        futures = [pool.submit(work, folder) for folder in folders]
        try:
            watch(futures, signals)
        except BaseException:
            signals.append(signal.SIGTERM)  # The other workers save and stop.
            raise


def watch(futures: list[Future], signals: list[int]) -> None:
    """Wait until every host's work has ended, passing signals on between the hosts."""
    while True:
        done, busy = wait(futures, timeout=0.25, return_when=FIRST_EXCEPTION)
        for future in done:
            future.result()
        if number := int(hosts.largest(signals[0] if signals else 0)):
            signals.append(number)
        if not hosts.largest(len(busy)):
            return
