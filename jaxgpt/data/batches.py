"""Which tokens each step trains on: a function of the seed and the step alone."""

import functools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from jaxgpt.config import Config
from jaxgpt.data.dataset import Dataset, Split
from jaxgpt.data.draws import random_bits
from jaxgpt.data.packing import Batch, Rows, pack

PORTION_TOKENS = 2**20


@functools.lru_cache(maxsize=64)
def shuffled(seed: int, count: int, first_epoch: int, last_epoch: int) -> NDArray:
    """A permutation of `count` documents for each epoch, one after another."""
    index = np.arange(first_epoch * count, (last_epoch + 1) * count).reshape(-1, count)
    order = random_bits(seed, "order", index).argsort(axis=1)
    return order.astype(np.min_scalar_type(count)).ravel()


def row_width(split: Split, context: int) -> int:
    """The context, or less if no document is that long."""
    if split.boundaries is None:
        return context
    longest = int(np.diff(split.boundaries).max(initial=1))
    return min(context, -(-longest // 8) * 8)


class Batcher:
    """Cuts a training split into steps of `batch` documents or windows."""

    def __init__(self, split: Split, batch: int, context: int) -> None:
        self.split, self.batch = split, batch
        self.width = row_width(split, context)
        if split.boundaries is None:
            self.most_rows = batch
            self.epoch_steps = len(split.tokens) / (batch * context)
        else:
            lengths = np.diff(split.boundaries)
            self.most_rows = batch * -(-int(lengths.max()) // self.width)
            self.epoch_steps = len(lengths) / batch

    def rows(self, seed: int, first: int, steps: int) -> Rows:
        """The rows of `steps` steps, after `first` steps have been taken."""
        tokens, boundaries, _ = self.split
        index = np.arange(first * self.batch, (first + steps) * self.batch)
        if boundaries is None:
            starts = random_bits(seed, "windows", index) % np.uint64(len(tokens))
            spans = starts.astype(np.int64)[:, None] + np.arange(self.width + 1)
            windows = np.asarray(tokens.take(spans, mode="wrap"), np.int32)
            return Rows(Batch(windows[:, :-1], windows[:, 1:]), np.full(steps, self.batch))
        count = len(boundaries) - 1
        first_epoch, last_epoch = int(index[0]) // count, int(index[-1]) // count
        order = shuffled(seed, count, first_epoch, last_epoch)
        chosen = order[index - first_epoch * count].astype(np.int64).reshape(steps, self.batch)
        starts = boundaries[chosen]
        return pack(tokens, starts, boundaries[chosen + 1] - starts, self.width, self.batch > 1)


def batches(config: Config, dataset: Dataset) -> Iterator[Batch]:
    """The batch of each step of a run, for a loop of one's own.

    Packed batches are padded to a power of two of rows, so that few shapes are compiled.
    """
    batcher = Batcher(dataset.train, config.train.batch, config.model.context)
    for step in range(config.train.steps):
        batch = batcher.rows(config.seed, step, 1).batch
        rows = len(batch.inputs)
        yield batch if config.data.mode == "stream" else pad(batch, 1 << (rows - 1).bit_length())


def pad(batch: Batch, rows: int) -> Batch:
    """Add empty rows up to a total of `rows`."""
    extra = ((0, rows - len(batch.inputs)), (0, 0))
    inputs, targets, segments = batch
    return Batch(
        np.pad(inputs, extra),
        np.pad(targets, extra, constant_values=-1),
        None if segments is None else np.pad(segments, extra),
    )


def every_token(split: Split, context: int) -> Batch:
    """Rows that predict each token of a split once."""
    edges = np.array([0, split.targets]) if split.boundaries is None else split.boundaries
    share = split.boundaries is not None
    width = row_width(split, context)
    return pack(split.tokens, edges[None, :-1], np.diff(edges)[None], width, share).batch


def portions(split: Split, context: int) -> Iterator[Split]:
    """Parts with the windows of the whole, so that a vast stream is never laid out at once."""
    if split.boundaries is not None:
        yield split
        return
    size = -(-PORTION_TOKENS // context) * context
    for first in range(0, split.targets, size):
        yield split._replace(tokens=split.tokens[first : first + size + 1])
