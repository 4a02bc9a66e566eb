"""Which tokens each step trains on: a function of the seed and the step alone."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxgpt.config import Config, planned_steps
from jaxgpt.data.dataset import Dataset, Split
from jaxgpt.data.draws import random_bits
from jaxgpt.data.packing import PADDING, Batch, Rows, pack
from jaxgpt.errors import UserError

PORTION_TOKENS = 2**20
# Examples whose mean length is less than this share of the longest are cheaper packed.
EVEN = 0.6


@functools.lru_cache(maxsize=16)
def shuffled(seeds: tuple[int, ...], count: int, epochs: range, needed: int) -> NDArray:
    """For each seed, the first `needed` of a permutation of `count` documents for each epoch."""
    index = np.arange(epochs.start * count, epochs.stop * count, dtype=np.uint64).reshape(-1, count)

    def order(seed: int) -> NDArray:
        keys = random_bits(seed, "order", index)
        if needed >= count:
            return keys.argsort(axis=1).ravel()
        smallest = keys[0].argpartition(needed)[:needed]
        return smallest[keys[0, smallest].argsort()]

    return np.stack([order(seed).astype(np.min_scalar_type(count)) for seed in seeds])


class Shape(NamedTuple):
    """How a split lies in rows."""

    width: int
    """The context, or less if no document is that long."""
    tail: int = 0
    """If not 0, each example ends a row of its own, and only so many last positions are scored."""
    segmented: bool = False
    """Whether rows need `segments`."""

    @classmethod
    def of(cls, split: Split, context: int) -> "Shape":
        if split.boundaries is None:
            return cls(context)
        lengths = split.lengths
        longest = int(lengths.max(initial=1))
        if split.answers is not None and longest > context:
            raise UserError(
                f"{split.longest} needs a context of {longest} tokens, and model.context is "
                f"{context}; raise it, or shorten the example"
            )
        if split.answers is not None and split.targets and lengths.mean() >= EVEN * longest:
            return cls(longest, int(np.diff(split.answers).max()) + 1, lengths.min() < longest)
        return cls(min(context, -(-longest // 8) * 8), segmented=True)


def row_width(split: Split, context: int) -> int:
    return Shape.of(split, context).width


def lay_out(split: Split, chosen: NDArray, shape: Shape, share: bool) -> Rows:
    """The rows of the documents `chosen` [steps, documents]."""
    tokens, boundaries, answers = split.tokens, split.boundaries, split.answers
    assert boundaries is not None
    starts = boundaries[chosen]
    if answers is None:
        return pack(tokens, starts, boundaries[chosen + 1] - starts, shape.width, share)
    first, last = answers[chosen, 0], answers[chosen, 1]
    if not shape.tail:
        return pack(tokens, starts, last - starts, shape.width, share, first)
    index = last.reshape(-1, 1) + np.arange(-shape.width, 1)
    ids, real = tokens.take(index, mode="clip").astype(np.int32), index >= starts.reshape(-1, 1)
    tail = np.s_[:, -shape.tail :]
    targets = np.where(index[tail] >= first.reshape(-1, 1), ids[tail], PADDING)
    segments = real[:, :-1].astype(np.int32) if shape.segmented else None
    batch = Batch((ids * real)[:, :-1], targets, segments)
    return Rows(batch, np.full(len(chosen), chosen.shape[1]))


class Batcher:
    """Cuts a training split into steps of `batch` documents or windows."""

    def __init__(self, split: Split, batch: int, context: int) -> None:
        self.split, self.batch, self.shape = split, batch, Shape.of(split, context)
        self.width = self.shape.width
        if split.boundaries is None:
            self.max_rows = batch
            self.epoch_steps = len(split.tokens) / (batch * context)
        else:
            lengths = split.lengths
            self.max_rows = batch * -(-int(lengths.max()) // self.width)
            self.epoch_steps = len(lengths) / batch

    def rows(self, seeds: Sequence[int], first: int, steps: int) -> Rows:
        """The rows of `steps` steps after the `first`, for one seed after another."""
        tokens, boundaries = self.split.tokens, self.split.boundaries
        index = np.arange(first * self.batch, (first + steps) * self.batch)
        if boundaries is None:
            bits = np.concatenate([random_bits(seed, "windows", index) for seed in seeds])
            starts = (bits % np.uint64(len(tokens))).astype(np.int64)
            windows = np.asarray(
                tokens.take(starts[:, None] + np.arange(self.width + 1), mode="wrap"), np.int32
            )
            counts = np.full(len(seeds) * steps, self.batch)
            return Rows(Batch(windows[:, :-1], windows[:, 1:]), counts)
        count, last = len(boundaries) - 1, int(index[-1])
        epochs = range(int(index[0]) // count, last // count + 1)
        # Well ahead, so that the next steps find their order in the cache.
        needed = min(1024 << 3 * -(-(last // 1024).bit_length() // 3), count)
        order = shuffled(tuple(seeds), count, epochs, needed)
        chosen = order[:, index - epochs.start * count].astype(np.int64).reshape(-1, self.batch)
        return lay_out(self.split, chosen, self.shape, share=self.batch > 1)


def batches(config: Config, dataset: Dataset) -> Iterator[Batch]:
    """The batch of each step of a run, for a loop of one's own.

    Packed batches are padded to a power of two of rows, so that few shapes are compiled.
    """
    batcher = Batcher(dataset.train, config.train.batch, config.model.context)
    for step in range(planned_steps(config)):
        if dataset.task:
            batch = dataset.task.whole_step(config, step)
        else:
            batch = batcher.rows([config.seed], step, 1).batch
        (rows, width), tail = batch.inputs.shape, batch.targets.shape[1]
        targets = np.pad(batch.targets, ((0, 0), (width - tail, 0)), constant_values=PADDING)
        packed = dataset.train.boundaries is not None and not batcher.shape.tail
        yield pad(batch._replace(targets=targets), 1 << (rows - 1).bit_length() if packed else rows)


def pad(batch: Batch, rows: int) -> Batch:
    """Add empty rows up to a total of `rows`."""
    extra = ((0, rows - len(batch.inputs)), (0, 0))
    inputs, targets, segments = batch
    return Batch(
        np.pad(inputs, extra),
        np.pad(targets, extra, constant_values=PADDING),
        None if segments is None else np.pad(segments, extra),
    )


def every_token(split: Split, shape: Shape) -> Batch:
    """Rows that predict each target of a split once."""
    if split.boundaries is None:
        return pack(split.tokens, np.array([[0]]), split.lengths[None], shape.width, False).batch
    return lay_out(split, np.arange(len(split.boundaries) - 1)[None], shape, share=True).batch


def portions(split: Split, context: int) -> Iterator[Split]:
    """Parts with the windows of the whole, so that a vast stream is never laid out at once."""
    if split.boundaries is not None:
        yield split
        return
    size = -(-PORTION_TOKENS // context) * context
    for first in range(0, split.targets, size):
        yield split._replace(tokens=split.tokens[first : first + size + 1])
