"""A study directory: its plan, and training whatever of it is asked for and not yet done."""

import contextlib
import queue
import signal
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from pathlib import Path

import jax
import msgspec
from tqdm import tqdm

from jaxgpt.accel import hosts
from jaxgpt.accel.memory import available_bytes
from jaxgpt.accel.placement import Capacity
from jaxgpt.data.dataset import Dataset
from jaxgpt.runs.directory import environment, read_manifest
from jaxgpt.storage.files import STAMP, own, read_json, write_json, write_whole
from jaxgpt.storage.signals import Interrupted, deferred_signals
from jaxgpt.studies.cohort import CohortFolder
from jaxgpt.studies.jobs import Job
from jaxgpt.studies.plan import Cohort, extend_plan, run_bytes
from jaxgpt.studies.results import Result
from jaxgpt.studies.summary import result_of

MARKER = "study.json"


class StudyDirectory:
    def __init__(self, path: Path, quiet: bool = False) -> None:
        self.path, self.quiet = path, quiet
        self.capacity = Capacity.here()
        self.trained = 0

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        with own(self.path, MARKER, "study") if hosts.is_leader() else contextlib.nullcontext():
            if (self.path / MARKER).exists():
                read_manifest(self.path / MARKER, "study")
            elif hosts.is_leader():
                write_json(self.path / MARKER, STAMP | environment())
            yield

    def stored_plan(self) -> list[Cohort]:
        path = self.path / "plan.json"
        return msgspec.convert(read_json(path), list[Cohort]) if path.exists() else []

    def needed(self, plan: list[Cohort], jobs: Sequence[Job]) -> list[tuple[CohortFolder, Job]]:
        """The cohorts that hold any of the jobs, each with one of those."""
        wanted = {job.run: job for job in jobs}
        first = (next((wanted[m.run] for m in c.members if m.run in wanted), None) for c in plan)
        return [
            (CohortFolder(self.path, c), job) for c, job in zip(plan, first, strict=True) if job
        ]

    def results(self, jobs: Sequence[Job]) -> list[Result]:
        """A row for each job, training those that have none yet."""
        if hosts.is_leader():
            stored = self.stored_plan()
            if (plan := extend_plan(stored, jobs, self.capacity)) != stored:
                write_whole(self.path / "plan.json", msgspec.json.encode(plan))
        hosts.meet()
        needed = self.needed(self.stored_plan(), jobs)
        unfinished = [(folder, job) for folder, job in needed if not folder.finished]
        hosts.meet()  # All hosts must see the same list before any of them shortens it.
        with deferred_signals() as signals:
            self.train(hosts.share(unfinished), signals)
        if signals:
            message = f"Saved. To go on, repeat with --out {self.path}"
            raise Interrupted(message, signals[0])
        self.trained += sum(len(folder.cohort.members) for folder, _ in unfinished)

        rows = {}
        for folder, job in needed:
            tests = folder.test_losses(job.dataset) if job.phase == "confirm" else None
            for index, progress in enumerate(folder.progress()):
                test = tests[index] if tests else None
                rows[folder.cohort.members[index].run] = (folder.cohort, index, progress, test)
        return [result_of(job, *rows[job.run]) for job in jobs]

    def train(self, cohorts: Sequence[tuple[CohortFolder, Job]], signals: list[int]) -> None:
        """A thread for each device, or for each core of a CPU, takes cohorts in turn."""
        largest = max((folder.cohort.size * run_bytes(job) for folder, job in cohorts), default=1)
        per_device = min(self.capacity.workers_per_device, available_bytes() // (2 * largest))
        idle: queue.SimpleQueue = queue.SimpleQueue()
        for device in self.capacity.devices * max(per_device, 1):
            idle.put(device)
        total = sum(len(f.cohort.members) * job.config.train.steps for f, job in cohorts)
        hidden = self.quiet or not hosts.is_leader() or None
        bar = tqdm(total=total, unit="step", unit_scale=True, disable=hidden, leave=False)

        def work(folder: CohortFolder, dataset: Dataset) -> None:
            device = idle.get()
            try:
                if not signals:
                    with jax.default_device(device):
                        folder.train(dataset, signals, bar.update)
            finally:
                idle.put(device)

        with bar, ThreadPoolExecutor(idle.qsize()) as pool:
            futures = [pool.submit(work, folder, job.dataset) for folder, job in cohorts]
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
