"""Which characters of a running text go to which split."""

import bisect
import logging
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxgpt.config import Data
from jaxgpt.data.corpus import SPLITS
from jaxgpt.data.draws import scramble
from jaxgpt.data.groups import group_text, run_starts
from jaxgpt.data.marks import Marks
from jaxgpt.data.reading import END, tidy

log = logging.getLogger("jaxgpt")

# Indices into SPLITS, and one for copies of held-out text that their split has no room for.
TRAIN, VALID, TEST, SURPLUS = range(4)
# Less is a sentence or two, perhaps repeated, and a part that is held out could not be learned.
MIN_DISTINCT = 256


def plain(text: str) -> str:
    """What content is judged by, so a tokenizer that takes untidy text gets the same splits."""
    return tidy(text.replace("\ufeff", ""))


class Spans(NamedTuple):
    """From each of `starts` on, the text belongs to that one of `splits`."""

    starts: list[int]
    splits: list[int]
    by_content: bool
    """If so, `starts` count the characters of the `plain` text."""

    def cut(self, block: str, at: int) -> Iterator[tuple[int, str]]:
        """The parts of a block that begins at the position `at`, each with its split."""
        counted = plain(block) if self.by_content else block
        first = bisect.bisect_right(self.starts, at)
        last = bisect.bisect_left(self.starts, at + len(counted), lo=first)
        cuts = [start - at for start in self.starts[first:last]]
        if counted != block:
            cuts = [untidy_position(block, cut) for cut in cuts]
        splits = self.splits[first - 1 : last]
        for split, start, end in zip(splits, [0, *cuts], [*cuts, len(block)], strict=True):
            if start < end and split != SURPLUS:
                yield split, block[start:end]

    def divide(self, blocks: Iterable[str]) -> Iterator[tuple[str, str]]:
        """The whole text in parts, each with the name of its split."""
        at, in_document = 0, set[int]()
        for block in blocks:
            for split, text in self.cut(block, at):
                if self.by_content and END in text:  # It ends in every split that has some of it.
                    yield from ((SPLITS[other], END) for other in sorted(in_document - {split}))
                    in_document.clear()
                if not text.endswith(END):
                    in_document.add(split)
                yield SPLITS[split], text
            at += len(plain(block) if self.by_content else block)


def untidy_position(text: str, position: int) -> int:
    """Where in `text` this position of `plain(text)` is."""
    return bisect.bisect_right(range(len(text)), position, key=lambda n: len(plain(text[: n + 1])))


def end_cuts(length: int, data: Data) -> tuple[int, int]:
    """Where the test and the validation begin, in data that runs train, test, validation."""
    held_out = data.valid_share + data.test_share
    return int(length * (1 - held_out)), int(length * (1 - data.valid_share))


def end_spans(length: int, data: Data, held_out: int) -> Spans:
    """As `end_cuts`, but the test and the validation each have at most `held_out`."""
    test, valid = end_cuts(length, data)
    valid_start = max(valid, length - held_out)
    test_start = valid_start - min(valid - test, held_out)
    return Spans([0, test_start, valid_start], [TRAIN, TEST, VALID], by_content=False)


def content_spans(marks: Marks, data: Data, held_out: int) -> Spans | None:
    """Validation takes the groups with the lowest hashes, and the test those with the highest.

    None, with a note, if the text has too few groups to fill the splits.
    """
    starts, keys = group_text(marks, held_out)
    # A piece may bring a boundary with it, if it is the last of its document in its split.
    lengths = np.diff(starts, append=marks.length) + (len(marks.starts) > 1)
    _, first, group = np.unique(scramble(keys), return_index=True, return_inverse=True)
    sizes = np.bincount(group, lengths)
    splits = np.full(len(sizes), TRAIN)
    filled = lengths[first].sum() >= MIN_DISTINCT or not data.valid_share + data.test_share
    for split, share, direction in ((VALID, data.valid_share, 1), (TEST, data.test_share, -1)):
        wanted = min(share * marks.length, held_out)
        free = np.flatnonzero(splits == TRAIN)[::direction]
        if wanted and len(free):
            splits[free[choose(sizes[free], wanted, held_out)]] = split
        filled &= sizes[splits == split].sum() >= wanted / 8
    training = (1 - data.valid_share - data.test_share) * marks.length
    if not filled or sizes[splits == TRAIN].sum() < training / 2:
        log.warning(
            "The text is too short or repetitive to hold out passages, so its end is held out. "
            "The loss there says little about other text."
        )
        return None
    splits = splits[group]
    for split in (VALID, TEST):
        own = np.flatnonzero(splits == split)
        splits[own[np.cumsum(lengths[own]) > held_out]] = SURPLUS
    changes = run_starts(splits)
    return Spans(starts[changes].tolist(), splits[changes].tolist(), by_content=True)


def choose(sizes: NDArray, wanted: float, held_out: int) -> list[int]:
    """The first groups that add up to about `wanted`, or else the one that comes nearest."""
    chosen, total, room = [], 0.0, min(1.1 * wanted, held_out)
    for index, size in enumerate(sizes):
        if total >= 0.98 * wanted:
            break
        if total + size <= room:
            chosen.append(index)
            total += size
    return chosen if total >= wanted / 2 else [int(np.abs(np.log(sizes / wanted)).argmin())]
