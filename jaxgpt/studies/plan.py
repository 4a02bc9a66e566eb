"""Which runs train together. Rounding depends on the cohort, so a plan is stored and kept."""

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import jax
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from jaxgpt.accel.memory import available_bytes, needed_bytes
from jaxgpt.accel.placement import Capacity
from jaxgpt.accel.programs import Length, length_of
from jaxgpt.config import Config, Optim, flatten
from jaxgpt.data.batches import row_width
from jaxgpt.data.dataset import Dataset
from jaxgpt.engine.trainer import row_tokens
from jaxgpt.errors import UserError
from jaxgpt.parts import numbers_of, with_numbers
from jaxgpt.runs.directory import damage_named
from jaxgpt.storage.files import read_json
from jaxgpt.storage.migrations import stored_config
from jaxgpt.studies.jobs import Job, name_of, names_of

# About the work, in parameters × tokens, that takes as long as compiling another cohort size.
COMPILE_WORK = 4e9


class Member(Struct, frozen=True):
    run: str
    """Its name in the results: that of its job, unless other code has already trained that."""
    seed: int
    optim: Optim
    job: str = ""
    numbers: dict[str, float] = {}
    """Those of the model."""


class Cohort(Struct, frozen=True):
    name: str
    structure: str
    data_hash: str
    config: Config
    members: list[Member]
    size: int
    """The last member is repeated up to this size, so that cohorts share a compiled program."""
    stale: bool = False
    """Whether other code trained it, when it was last asked for."""
    origin: dict[str, str] = {}
    """Of fine-tunes: the path and the hash of their starting run, as in a run's manifest."""
    length: Length = "long"
    """Of the work that it was planned with. It decides the compiling, and so the rounding."""

    def configs(self, base: Config | None = None) -> list[Config]:
        """Each member's seed and numbers, in the cohort's config or a `base` of its structure."""
        base, filled = base or self.config, self.members + self.members[-1:] * self.size
        return [
            replace(
                base,
                seed=member.seed,
                model=with_numbers(base.model, member.numbers),
                optim=replace(member.optim, name=base.optim.name),
            )
            for member in filled[: self.size]
        ]

    def folder(self, study: Path) -> Path:
        return study / "cohorts" / self.name

    def is_finished(self, study: Path) -> bool:
        return (self.folder(study) / "progress.json").exists()

    def program(self) -> tuple:
        """Equal for cohorts that run one compiled step."""
        config, train = self.config, self.config.train
        dropout = any(member.numbers["model.dropout"] for member in self.members)
        shape = (self.size, self.length, self.data_hash, train.batch, train.accumulate, dropout)
        return (
            jax.tree.structure((config.model, config.optim)),
            train.dtype,
            train.loss,
            train.log,
            shape,
        )


def read_plan(study: Path) -> list[Cohort]:
    stored = read_json(study / "plan.json") if (study / "plan.json").exists() else []
    with damage_named(study / "plan.json"):
        plan = zip(msgspec.convert(stored, list[Cohort]), stored, strict=True)
    return [
        with_jobs(own if own.members[0].numbers else from_format_1(own, raw)) for own, raw in plan
    ]


def with_jobs(cohort: Cohort) -> Cohort:
    """A job's name leaves out the defaults, which can be edited. The stored settings decide."""
    names = functools.cache(
        functools.partial(names_of, data_hash=cohort.data_hash, origin=cohort.origin)
    )
    members = [
        replace(member, job=f"{names(replace(config, seed=0))[1]}-{member.seed}")
        for member, config in zip(cohort.members, cohort.configs(), strict=False)
    ]
    return replace(cohort, structure=names(cohort.config)[0], members=members)


def from_format_1(cohort: Cohort, stored: dict) -> Cohort:
    config = stored_config(flatten(stored["config"]))
    nesterov, numbers = config.optim.nesterov, numbers_of(config.model)
    members = [
        replace(member, optim=replace(member.optim, nesterov=nesterov), numbers=numbers)
        for member in cohort.members
    ]
    return replace(cohort, config=config, members=members)


def check_same_start(plan: list[Cohort], jobs: Sequence[Job], study: Path) -> None:
    """Other weights under the same path would replace the study's results with another's."""
    now = {job.origin["init"]: job.origin for job in jobs if job.start}
    for origin in (cohort.origin for cohort in plan if cohort.origin):
        if now.get(origin["init"], origin) != origin:
            raise UserError(
                f"the model in {origin['init']} has changed since {study} began from it; restore "
                "it, or choose another --out"
            )


def run_bytes(config: Config, dataset: Dataset) -> int:
    train, width = config.train, row_width(dataset.train, config.model.context)
    curves = 4 * (3 + len(train.log)) * train.steps
    return needed_bytes(config, math.ceil(train.batch / train.accumulate), width) + curves


def step_work(job: Job) -> int:
    width = row_width(job.dataset.train, job.config.model.context)
    return job.parameters * job.config.train.batch * width


def extend_plan(
    plan: list[Cohort], jobs: Sequence[Job], capacity: Capacity, steady: int = 0
) -> list[Cohort]:
    """`plan`, and after it new cohorts for the jobs that it lacks.

    A `steady` size holds however many jobs there are. A model too large for it gets a divisor.
    """
    planned = {member.job for cohort in plan if not cohort.stale for member in cohort.members}
    taken = {member.run for cohort in plan for member in cohort.members}

    def member(job: Job) -> Member:
        name, config = job.run.partition("-")[0], job.config
        others = (f"{name_of(name, n)}-{config.seed}" for n in itertools.count(1))
        run = next(run for run in itertools.chain([job.run], others) if run not in taken)
        return Member(run, config.seed, config.optim, job.run, numbers_of(config.model))

    groups: dict[str, list[Job]] = collections.defaultdict(list)
    for job in {job.run: job for job in jobs if job.run not in planned}.values():
        groups[job.structure].append(job)
    # What leaves a structure as it is, such as the data's path or train.remat, follows the study.
    current = {job.structure: job for job in jobs}

    def updated(cohort: Cohort) -> Cohort:
        job = current.get(cohort.structure)
        return replace(cohort, config=job.config, origin=job.origin) if job else cohort

    extended = list(map(updated, plan))
    length = "long" if steady else study_length(plan, groups.values())
    for structure, group in groups.items():
        earlier = [cohort.size for cohort in plan if cohort.structure == structure]
        limit = max_cohort_size(group[0], capacity)
        workers = math.ceil(capacity.workers / len(groups))
        size = math.gcd(steady, min(steady, limit)) or cohort_size(group, earlier, workers, limit)
        group.sort(key=lambda job: job.config.seed)  # Members with one seed share their batches.
        for first in range(0, len(group), size):
            members = list(map(member, group[first : first + size]))
            name = name_of([own.run for own in members], size)
            job = group[0]
            cohort = Cohort(name, structure, job.dataset.digest, job.config, members, size)
            extended.append(replace(cohort, origin=job.origin, length=length))
    return extended


def study_length(plan: list[Cohort], groups: Iterable[list[Job]]) -> Length:
    """One for all new cohorts, and for later ones where it can be, so that they share programs."""
    tokens: collections.Counter[tuple[object, int]] = collections.Counter()
    for group in groups:
        job = group[0]
        model = jax.tree.structure(job.config.model), job.parameters
        tokens[model] += len(group) * row_tokens(job.config, job.dataset)
    lengths = [length_of(parameters, count) for (_, parameters), count in tokens.items()]
    return "long" if "long" in (*lengths, *(cohort.length for cohort in plan)) else "short"


def max_cohort_size(job: Job, capacity: Capacity) -> int:
    """As many as gain from mapping and fit in memory."""
    room = available_bytes() // (
        2 * capacity.workers_per_device * run_bytes(job.resolved, job.dataset)
    )
    return max(1, min(capacity.cohort_work // step_work(job), capacity.max_members, room))


def cohort_size(group: list[Job], earlier: list[int], workers: int, limit: int) -> int:
    """Up to `limit`, yet with a cohort for every worker."""
    job, count = group[0], len(group)
    work = step_work(job)
    cohorts = math.ceil(count / limit / workers) * workers
    size = math.ceil(count / cohorts)
    for known in earlier:
        wasted = (-count % known) * work * job.config.train.steps
        if size / 2 <= known <= limit and wasted < COMPILE_WORK:
            return known
    return size
