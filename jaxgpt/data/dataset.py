"""A text, split three ways and tokenized."""

import hashlib
import itertools
import json
import math
import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from jaxgpt.config import Data
from jaxgpt.data.corpus import SPLITS as SPLITS
from jaxgpt.data.corpus import is_folder, open_corpus
from jaxgpt.data.draws import scramble
from jaxgpt.data.marks import Marks
from jaxgpt.data.reading import check_lines, documents, passages, read_text, tidy
from jaxgpt.data.splits import content_spans, plain
from jaxgpt.data.tokenizers import WORD, Tokenizer, fit_tokenizer, fixed_tokenizer
from jaxgpt.errors import UserError

if TYPE_CHECKING:
    from jaxgpt.data.tasks.generator import Generator


class Split(NamedTuple):
    """Token ids, of which all but the first are predicted."""

    tokens: NDArray
    boundaries: NDArray | None
    """For a list, where the boundary tokens stand: document i lies between entries i and i + 1."""
    bytes: float
    """The UTF-8 length of the predicted text, with a byte for each closing boundary."""
    answers: NDArray | None = None
    """[documents, 2]: the indices of each one's first and last predicted token, if not all are.

    The last is its closing boundary, if it has one.
    """
    longest: str = "an example"
    """Where the longest of those examples stands, for a message."""

    @property
    def targets(self) -> int:
        """How many tokens are predicted."""
        if self.answers is not None:
            return int(np.diff(self.answers).sum()) + len(self.answers)
        return max(len(self.tokens) - 1, 0)

    @property
    def lengths(self) -> NDArray:
        """How many tokens the model reads of each document; of running text, in all."""
        if self.boundaries is None:
            return np.array([self.targets])
        ends = self.boundaries[1:] if self.answers is None else self.answers[:, 1]
        return ends - self.boundaries[:-1]

    def mean_length(self, context: int) -> float:
        """The tokens in one window or document of a batch."""
        return context if self.boundaries is None else float(self.lengths.mean())

    def bits_per_byte(self, loss: float | None) -> float | None:
        """From nats per token. Bare ids, which stand for no text, have none."""
        if loss is None or math.isnan(self.bytes):
            return None
        return loss * self.targets / self.bytes / math.log(2)


@dataclass(frozen=True, eq=False)
class Dataset:
    tokenizer: Tokenizer
    train: Split
    valid: Split
    test: Split
    digest: str
    """A hash of the content and the tokenizer, whatever the file is called."""
    known: NDArray | None = None
    """For a list, the sorted `fingerprints` of the training documents."""
    task: "Generator | None" = None
    """What makes fresh examples for each step. `train` is then only a sample of them."""


def fingerprints(texts: Sequence[str]) -> NDArray[np.uint64]:
    """64 bits for each text that are the same in every process."""
    encoded = list(map(str.encode, texts))
    high = np.fromiter(map(zlib.crc32, encoded), np.uint64, len(encoded))
    low = np.fromiter((zlib.crc32(text[::-1]) for text in encoded), np.uint64, len(encoded))
    return scramble(high << np.uint64(32) | low)


def split_documents(lines: list[str], data: Data) -> list[list[str]]:
    """In the order of SPLITS. By content, equal documents share a split."""
    if data.split == "end":
        test_start, valid_start = (
            int(len(lines) * (1 - share)) for share in (data.valid + data.test, data.valid)
        )
        return [lines[:test_start], lines[valid_start:], lines[test_start:valid_start]]
    place = (fingerprints(lines) >> np.uint64(11)) / 2**53
    valid, test = place < data.valid, place >= 1 - data.test
    return [list(itertools.compress(lines, chosen)) for chosen in (~valid & ~test, valid, test)]


def split_stream(text: str, data: Data) -> list[str]:
    """In the order of SPLITS."""
    if data.split == "end":
        return split_at_end(text, data)
    marks = Marks()
    for block in passages([text]):
        marks.add(plain(block))
    if not (spans := content_spans(marks, data, held_out=sys.maxsize)):
        return split_at_end(text, data)
    parts: dict[str, list[str]] = {name: [] for name in SPLITS}
    for name, part in spans.divide(passages([text])):
        parts[name].append(part)
    return ["".join(parts[name]) for name in SPLITS]


def split_at_end(text: str, data: Data) -> list[str]:
    """The text runs train, test, validation."""

    def cut(held_out: float) -> int:
        at = int(len(text) * (1 - held_out))
        if data.tokenizer == "word" and at and (word := WORD.match(text, at - 1)):
            return word.end()  # Half a word would not be in the vocabulary.
        return at

    test, valid = cut(data.valid + data.test), cut(data.valid)
    return [text[:test], text[valid:], text[test:valid]]


def tokenize(part: str | list[str], tokenizer: Tokenizer) -> Split:
    """A stream, or the documents of a list."""
    if isinstance(part, str):
        tokens = tokenizer.encode(part)
        first = tokenizer.count_bytes(int(tokens[0])) if len(tokens) else 0
        return Split(tokens, None, len(part.encode()) - first)
    if tokenizer.boundary is None:
        raise UserError("the vocabulary has no token that ends a line; use --data.mode stream")
    tokens = tokenizer.encode_documents(part)
    size = len("".join(part).encode()) + len(part)
    return Split(tokens, np.flatnonzero(tokens == tokenizer.boundary), size)


def read_content(
    data: Data, tokenizer: Tokenizer | None = None, any_lines: bool = True
) -> str | list[str]:
    """The stream, or the documents of a list."""
    text = (tokenizer.tidy if tokenizer else tidy)(read_text(data.path, data.encoding))
    if data.mode == "stream":
        return text
    if not any_lines:
        check_lines(text, data.path)
    return documents(text)


def load_split(data: Data, tokenizer: Tokenizer) -> Split:
    """What to score a model on: the whole of a file, or the validation split of a folder."""
    if is_folder(data.path):
        return load_folder(replace(data, mode="stream"), tokenizer).valid
    return tokenize(read_content(data, tokenizer), tokenizer)


def load_folder(data: Data, tokenizer: Tokenizer | None) -> Dataset:
    tokenizer, stored = open_corpus(data, tokenizer)
    train, valid, test = (Split(part.tokens, None, part.bytes) for part in stored)
    if not train.targets:
        raise UserError(f"{data.path} has under 2 tokens to train on; make it from more text")
    content = "".join(part.sha256 for part in stored)
    return Dataset(tokenizer, train, valid, test, data_hash(content, tokenizer))


def data_hash(content: str, tokenizer: Tokenizer) -> str:
    digest = hashlib.sha256(content.encode())
    digest.update(json.dumps(tokenizer.describe()).encode())
    return digest.hexdigest()


def read_dataset(
    data: Data, tokenizer: Tokenizer | None = None, *, any_lines: bool = False
) -> Dataset:
    """Read, split and tokenize. Without a `tokenizer`, the one that `data` names is made.

    `any_lines` lifts the limit on the length of a list's lines, for what was trained before it.
    """
    if is_folder(data.path):
        return load_folder(data, tokenizer)
    tokenizer = tokenizer or fixed_tokenizer(data)
    content = read_content(data, tokenizer, any_lines)
    parts: Sequence[str | list[str]]
    if isinstance(content, str):
        text, parts, known = content, split_stream(content, data), None
    else:
        text, parts = "\n".join(content), split_documents(content, data)
        known = np.sort(fingerprints(parts[0]))
    training = [parts[0]] if isinstance(parts[0], str) else parts[0]
    # Text without spaces is cut within what the word tokenizer takes for one word.
    covered = " ".join(map(str, parts)) if known is None and data.tokenizer == "word" else text
    tokenizer = tokenizer or fit_tokenizer(data, covered, training)
    train, valid, test = (tokenize(part, tokenizer) for part in parts)
    if not train.targets:
        raise UserError(
            f"the training part of {data.path} has {len(train.tokens) - (known is not None)} "
            "tokens and needs 2; give more text, or hold none out: --data.valid 0 --data.test 0"
        )
    return Dataset(tokenizer, train, valid, test, data_hash(text, tokenizer), known)
