"""Which runs train together. Rounding depends on the cohort, so a plan is stored and kept."""

import collections
import math
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from jaxgpt.accel.memory import available_bytes, needed_bytes
from jaxgpt.accel.placement import Capacity
from jaxgpt.config import Config, Optim
from jaxgpt.data.batches import row_width
from jaxgpt.studies.jobs import Job, name_of

# About the work, in parameters × tokens, that takes as long as compiling another cohort size.
COMPILE_WORK = 4e9


class Member(Struct, frozen=True):
    run: str
    seed: int
    optim: Optim


class Cohort(Struct, frozen=True):
    name: str
    structure: str
    data_hash: str
    config: Config
    members: list[Member]
    size: int
    """The last member is repeated up to this size, so that cohorts share a compiled program."""

    def configs(self) -> list[Config]:
        filled = self.members + self.members[-1:] * (self.size - len(self.members))
        return [replace(self.config, seed=member.seed, optim=member.optim) for member in filled]

    def program(self) -> tuple:
        """Equal for cohorts that run one compiled step."""
        model, optim, train = self.config.model, self.config.optim, self.config.train
        shape = (self.size, self.data_hash, train.batch, train.accumulate)
        return model, optim.name, optim.schedule, train.dtype, shape


def run_bytes(job: Job) -> int:
    train = job.config.train
    width = row_width(job.dataset.train, job.config.model.context)
    curves = 8 * train.steps
    return needed_bytes(job.config, math.ceil(train.batch / train.accumulate), width) + curves


def step_work(job: Job) -> int:
    width = row_width(job.dataset.train, job.config.model.context)
    return job.parameters * job.config.train.batch * width


def extend_plan(plan: list[Cohort], jobs: Sequence[Job], capacity: Capacity) -> list[Cohort]:
    """`plan`, and after it new cohorts for the jobs that it lacks."""
    planned = {member.run for cohort in plan for member in cohort.members}
    groups: dict[str, list[Job]] = collections.defaultdict(list)
    for job in {job.run: job for job in jobs if job.run not in planned}.values():
        groups[job.structure].append(job)
    # What leaves a structure as it is, such as the data's path or train.remat, follows the study.
    current = {job.structure: job.config for job in jobs}
    extended = [replace(c, config=current.get(c.structure, c.config)) for c in plan]
    for structure, group in groups.items():
        earlier = [cohort.size for cohort in plan if cohort.structure == structure]
        size = cohort_size(group, earlier, math.ceil(capacity.workers / len(groups)), capacity)
        group.sort(key=lambda job: job.config.seed)  # Members with one seed share their batches.
        for first in range(0, len(group), size):
            members = [
                Member(j.run, j.config.seed, j.config.optim) for j in group[first : first + size]
            ]
            name = name_of([member.run for member in members], size)
            extended.append(
                Cohort(name, structure, group[0].dataset.digest, group[0].config, members, size)
            )
    return extended


def cohort_size(group: list[Job], earlier: list[int], workers: int, capacity: Capacity) -> int:
    """As large as gains from mapping and fits in memory, yet with a cohort for every worker."""
    job, count = group[0], len(group)
    work = step_work(job)
    room = available_bytes() // (2 * capacity.workers_per_device * run_bytes(job))
    most = max(1, min(capacity.cohort_work // work, capacity.most_members, room))
    cohorts = math.ceil(count / most / workers) * workers
    size = math.ceil(count / cohorts)
    for known in earlier:
        wasted = (-count % known) * work * job.config.train.steps
        if size / 2 <= known <= most and wasted < COMPILE_WORK:
            return known
    return size
