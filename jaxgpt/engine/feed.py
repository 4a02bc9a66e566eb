"""The batches of many steps, in arrays of one shape, so that one program serves a whole run.

A step is made of passes of `rows` rows each. Most steps of a list fit in one; a step with longer
documents takes another, as does each part of an accumulated batch.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxgpt.accel import machine
from jaxgpt.accel.programs import Length
from jaxgpt.config import Config
from jaxgpt.data.batches import Batcher
from jaxgpt.data.dataset import Dataset
from jaxgpt.data.packing import PADDING, Batch, ranks
from jaxgpt.data.tasks.generator import Fresh

MAX_STRETCH = 1024
# What a feed holds, over all members, unless a few steps need more.
FEED_TOKENS, ACCELERATOR_FEED_TOKENS = 2**18, 2**24
# The fixed cost of a pass, in tokens that would take as long.
PASS_COST = 64
# On a CPU, a pass of about so many tokens keeps its activations in a core's cache.
CACHED_TOKENS = 1024


class Feed(NamedTuple):
    batch: Batch
    """[passes, rows, T], after a leading axis of members in a cohort."""
    edges: Any
    """Step i takes the passes from edges[i] up to edges[i + 1]. None if each step takes one."""
    short: Any
    """Whether each pass uses only the first half of its rows' width. None if too few would."""
    steps: Any
    """How many steps to take."""
    fresh: Fresh | None = None
    """For a generated task, which has no `batch`."""


class Feeder:
    def __init__(
        self, config: Config, dataset: Dataset, members: int, devices: int, length: Length = "long"
    ) -> None:
        split, task = dataset.train, dataset.task
        self.batcher = Batcher(split, config.train.batch, config.model.context)
        self.width = self.batcher.width
        # The same trial for every seed, so that all of them run the same program.
        trial_steps = int(np.clip(2**16 // (config.train.batch * self.width), 1, 128))
        trial, counts = self.batcher.rows([0], 0, trial_steps)
        rows = -(-cheapest_rows(counts, self.width) // config.train.accumulate)
        if cpu := machine.platform() == "cpu":
            rows = -(-rows // max(round(rows * self.width / (devices * CACHED_TOKENS)), 1))
        self.rows = -(-rows // devices) * devices
        self.fresh = task and Fresh(task, self.rows // devices, config.train.batch)
        self.one_pass = self.batcher.max_rows <= self.rows
        # A single line cannot be packed with others, so it gets a narrower row where it fits.
        # With dropout, that would make a member's masks depend on its neighbours' lines.
        # An accelerator would have to tell the host which branch to take, and for short work the
        # second branch takes longer to compile than it saves.
        alone = config.train.batch == 1 and not config.model.dropout and split.answers is None
        may_halve = cpu and alone and length == "long"
        self.halves = may_halve and np.mean(trial.targets[:, self.width // 2] == PADDING) > 0.5
        passes = np.ceil(counts / self.rows).mean()
        tokens = members * passes * self.rows * self.width
        room = FEED_TOKENS if cpu else min(FEED_TOKENS * 4 * members, ACCELERATOR_FEED_TOKENS)
        self.max_steps = MAX_STRETCH if task else int(np.clip(room // tokens, 4, MAX_STRETCH))
        self.id_type = np.min_scalar_type(-config.model.vocab_size)
        self.passes = self.max_steps if self.one_pass else int(2 * passes * self.max_steps)

    def feed(self, seeds: Sequence[int], first: int, steps: int) -> Feed:
        """`steps` steps after the `first`, for each seed."""
        if self.fresh:
            edges = np.arange(MAX_STRETCH + 1, dtype=np.int32) * -(-self.fresh.batch // self.rows)
            feed = Feed(Batch(None, None), edges, None, np.int32(steps), self.fresh)
            return feed._replace(edges=None) if self.one_pass else feed
        distinct, member = np.unique(seeds, return_inverse=True)
        drawn, counts = self.batcher.rows(distinct.tolist(), first, steps)
        passes = -(-counts.reshape(-1, steps).max(axis=0) // self.rows)
        edges = np.zeros(self.max_steps + 1, np.int32)
        edges[1 : steps + 1] = np.cumsum(passes)
        while self.passes < edges[steps]:
            self.passes *= 2
        starts = np.arange(len(distinct))[:, None] * self.passes + edges[:steps]
        places = np.repeat(starts.ravel() * self.rows, counts) + ranks(counts)

        def gather(rows: NDArray | None, padding: int) -> NDArray | None:
            if rows is None:
                return None
            shape = (len(distinct), self.passes, self.rows, rows.shape[-1])
            pool = np.full(shape, padding, self.id_type)
            pool.reshape(-1, shape[-1])[places] = rows
            return pool[member] if len(seeds) > 1 else pool[0]

        batch = Batch(*map(gather, drawn, (0, PADDING, 0)))
        short = None
        if self.halves:
            middle = batch.targets[..., self.width // 2].reshape(len(seeds), self.passes, self.rows)
            short = (middle == PADDING).all(axis=(0, 2))
        return Feed(batch, None if self.one_pass else edges, short, np.int32(steps))


def cheapest_rows(counts: NDArray, width: int) -> int:
    """The rows per pass that make steps of these row counts cheapest."""
    # A pass is never sized for a rare giant step: that would take its memory for every step.
    options = np.unique(counts[counts <= 2 * np.median(counts)])
    cost = np.ceil(counts[:, None] / options).mean(axis=0) * (options * width + PASS_COST)
    return int(options[cost.argmin()])
