"""The places where a text may be cut, each with a hash of the characters round it."""

import unicodedata
import zlib
from array import array
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from jaxgpt.data.draws import GOLDEN, scramble
from jaxgpt.data.reading import END

# A mark's hash covers this many characters on each side.
REACH = 16
# A longer run of letters is not a word, and may be cut between any two characters.
MAX_WORD = 64
# Beyond this many, only the marks with the lowest hashes are kept, which bounds the memory.
MAX_MARKS = 2**21
# What ends a word in scripts that are written without spaces.
PUNCTUATION = "。，、！？；："

# Bits that describe a character.
KNOWN, ENDS_WORD, JOINS_PREVIOUS, JOINS_NEXT = 1, 2, 4, 8
# Filled in as characters are met, since all of Unicode would take a second.
KINDS = np.zeros(0x110000, np.uint8)


def kind(character: str) -> int:
    if character.isspace() or character == END or character in PUNCTUATION:
        return KNOWN | ENDS_WORD | JOINS_PREVIOUS
    category = unicodedata.category(character)
    if category == "Cf":  # Such as the joiner within an emoji.
        return KNOWN | JOINS_PREVIOUS | JOINS_NEXT
    # Accents, skin tones, the ends of Hangul syllables and the halves of flags.
    ending = "\u1160" <= character <= "\u11ff" or "\U0001f1e6" <= character <= "\U0001f1ff"
    return KNOWN | JOINS_PREVIOUS * (category[0] == "M" or category == "Sk" or ending)


def kinds_of(points: NDArray) -> NDArray:
    kinds = KINDS.take(points)
    if kinds.all():
        return kinds
    for point in set(points[kinds == 0].tolist()):
        KINDS[point] = kind(chr(point))
    return KINDS.take(points)


def sliding(combine: Callable[[NDArray, NDArray], NDArray], values: NDArray, width: int) -> NDArray:
    """[N] -> [N - width + 1]: each run of `width` values combined. `width` is a power of two."""
    for level in range(width.bit_length() - 1):
        values = combine(values[: -(1 << level)], values[1 << level :])
    return values


def mix(left: NDArray, right: NDArray) -> NDArray:
    """One hash of two, in which their order counts."""
    product = left * GOLDEN.astype(left.dtype)
    return (product ^ product >> 15) + right


def find_marks(text: str) -> tuple[NDArray, NDArray]:
    """The positions and hashes of the marks, but for the half `MAX_WORD` at each end."""
    points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
    kinds, edge = kinds_of(points), MAX_WORD // 2
    before, after = kinds[edge - 1 : -edge - 1], kinds[edge:-edge]
    unspaced = sliding(np.bitwise_or, kinds, MAX_WORD)[:-1] & ENDS_WORD == 0
    between = (before & ENDS_WORD != 0) | unspaced & (before & JOINS_NEXT == 0)
    positions = np.flatnonzero(between & (after & JOINS_PREVIOUS == 0)) + edge
    sides = sliding(mix, points, REACH)
    hashes = scramble(sides[positions - REACH].astype(np.uint64) << 32 | sides[positions])
    # The lowest bit tells the start of a line, whose smaller hash also outlasts more thinning.
    return positions, np.where(
        points[positions - 1] == ord("\n"), hashes >> 3 | 1, hashes >> 1 << 1
    )


class Marks:
    """The marks and the documents of a text that is given a block at a time."""

    def __init__(self) -> None:
        self.length, self.tail = 0, ""
        self.found = [(np.empty(0, np.int64), np.empty(0, np.uint64))]
        self.count, self.ceiling = 0, 2**64 - 1
        self.starts, self.checksums = array("q", [0]), array("I", [0])

    def add(self, block: str) -> None:
        if len(text := self.tail + block) > MAX_WORD:
            positions, hashes = find_marks(text)
            self.keep(positions + (self.length - len(self.tail)), hashes)
        while self.count > MAX_MARKS:
            everything = self.arrays()
            self.found, self.count, self.ceiling = [], 0, self.ceiling // 2
            self.keep(*everything)
        self.tail = text[-MAX_WORD:]
        for index, part in enumerate(block.split(END)):
            if index:
                self.length += 1
                self.starts.append(self.length)
                self.checksums.append(0)
            self.checksums[-1] = zlib.crc32(part.encode(), self.checksums[-1])
            self.length += len(part)

    def keep(self, positions: NDArray, hashes: NDArray) -> None:
        if self.ceiling < 2**64 - 1:
            kept = np.flatnonzero(hashes < self.ceiling)
            positions, hashes = positions[kept], hashes[kept]
        self.found.append((positions, hashes))
        self.count += len(positions)

    def arrays(self) -> tuple[NDArray, NDArray]:
        """The position and the hash of each mark."""
        positions, hashes = zip(*self.found, strict=True)
        return np.concatenate(positions), np.concatenate(hashes)

    def documents(self) -> tuple[NDArray, NDArray, NDArray]:
        """The start, the length and the hash of each document."""
        starts = np.array(self.starts)
        lengths = np.diff(starts, append=self.length + 1) - 1
        hashes = scramble(lengths.astype(np.uint64) << 32 | np.array(self.checksums, np.uint64))
        return starts, lengths, hashes
