"""From marks to groups: each is a passage or a short document, with all copies of its text."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxgpt.data.marks import Marks, mix, sliding

# The bounds on the usual length of a passage, in characters.
MIN_PASSAGE, MAX_PASSAGE = 32, 4096
# A document up to this long is not cut.
MAX_RECORD = 8192
# With fewer groups than this, 5% of the text could not be held out, so passages get shorter.
MIN_GROUPS = 48
MARKS_PER_PASSAGE = 32
# How finely the copies may break up the average passage.
MAX_FRAGMENTS = 6


class Pieces(NamedTuple):
    """A text in consecutive pieces. Those with the same key are a group."""

    starts: NDArray
    keys: NDArray


def group_text(marks: Marks, held_out: int) -> Pieces:
    """No passage or uncut document is much longer than a split of `held_out` has room for."""
    # The bias from seams falls as 1 / size, and sampling noise grows as sqrt(size / length).
    size = min(nearest_power(6 * marks.length ** (1 / 3)), MAX_PASSAGE, held_out // 8)
    positions, hashes = marks.arrays()
    starts, lengths, checksums = marks.documents()
    long = lengths > min(MAX_RECORD, marks.length // 10, held_out // 2)
    if len(starts) > 1:
        document = np.searchsorted(starts, positions, "right") - 1
        inside = long[document] & (positions != starts[document])
        positions, hashes = positions[inside], hashes[inside]
    while True:
        size = max(size, MIN_PASSAGE)
        passages = max(int(lengths[long].sum()) / size, 1)
        kept = thinned(hashes, passages * MARKS_PER_PASSAGE)
        radius = nearest_power(len(kept) / passages / 2)
        slots = np.searchsorted(positions[kept], starts)
        keys = group_keys(
            np.insert(hashes[kept], slots, checksums), slots + np.arange(len(slots)), radius
        )
        changes = run_starts(keys)
        if size == MIN_PASSAGE or len(np.unique(keys[changes])) >= MIN_GROUPS:
            return Pieces(np.insert(positions[kept], slots, starts)[changes], keys[changes])
        size //= 2


def nearest_power(number: float) -> int:
    """Of two. Rounded so, a small edit of the text seldom changes a size."""
    return 2 ** round(math.log2(max(number, 1)))


def run_starts(values: NDArray) -> NDArray:
    """[7, 7, 3, 7] -> [0, 2, 3]."""
    return np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))


def thinned(hashes: NDArray, wanted: float) -> NDArray:
    """The indices of about so many marks: those with the lowest hashes."""
    ceiling = 2**64 - 1
    while np.count_nonzero(hashes <= ceiling // 2) > wanted * 2 / 3 and ceiling:
        ceiling //= 2
    return np.flatnonzero(hashes <= ceiling)


def group_keys(hashes: NDArray, documents: NDArray, radius: int) -> NDArray:
    """The key of the text after each mark. `documents` are the marks at which one begins."""
    # A passage begins at a mark that ranks first within `radius` marks. Starts of lines win.
    following = sliding(mix, np.pad(hashes, (0, radius - 1)), radius)
    rank = following >> 1 | ~hashes << 63
    lowest = sliding(np.minimum, np.pad(rank, radius, constant_values=2**64 - 1), 2 * radius)
    begins = rank == np.minimum(lowest[:-1], lowest[1:])
    begins[documents], following[documents] = True, hashes[documents]
    own = following[begins][np.cumsum(begins) - 1]

    # In text with few words, short stretches recur by chance. A copy must then be longer.
    width = max(radius // 4, 2)
    while width < len(hashes):
        keys = follow_copies(own, hashes, width)
        if len(run_starts(keys)) <= MAX_FRAGMENTS * begins.sum():
            return keys
        width *= 2
    return own


def follow_copies(keys: NDArray, hashes: NDArray, width: int) -> NDArray:
    """Marks that begin or end equal runs of `width` marks all take the lowest of their keys.

    Passages alone would not do: those at the two ends of a copy differ from the original's.
    """
    runs, run = np.unique(sliding(mix, hashes, width), return_inverse=True)
    keys = keys.copy()
    for offset in (0, width - 1, 0):
        part, lowest = keys[offset : offset + len(run)], np.full_like(runs, 2**64 - 1)
        np.minimum.at(lowest, run, part)
        part[:] = lowest[run]
    return keys
