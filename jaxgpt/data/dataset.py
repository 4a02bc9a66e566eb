"""A text, split three ways and tokenized."""

import hashlib
import itertools
import json
import math
import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from jaxgpt.config import Data
from jaxgpt.data.corpus import SPLITS
from jaxgpt.data.draws import scramble
from jaxgpt.data.marks import Marks
from jaxgpt.data.pretrained import PretrainedTokenizer
from jaxgpt.data.reading import END, passages
from jaxgpt.data.sources import Example
from jaxgpt.data.splits import content_spans, end_cuts, plain
from jaxgpt.data.tokenizers import WORD, Tokenizer
from jaxgpt.errors import UserError

if TYPE_CHECKING:
    from jaxgpt.data.tasks.generator import Generator

Item = TypeVar("Item")
Row = TypeVar("Row", list, np.ndarray)

ENCODED_AT_ONCE = 1024


class Split(NamedTuple):
    """Token ids, of which all but the first are predicted."""

    tokens: NDArray
    boundaries: NDArray | None
    """For a list, where each document starts, most often with a boundary; then where all end."""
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
    """A tokenizer, and the data's three splits as token ids."""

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


def split_in_order(items: Row, data: Data) -> list[Row]:
    """In the order of SPLITS."""
    test, valid = end_cuts(len(items), data)
    return [items[:test], items[valid:], items[test:valid]]


def split_documents(items: list[Item], keys: Sequence[str], data: Data) -> list[list[Item]]:
    """In the order of SPLITS. By content, items with equal keys share a split."""
    if data.split == "end":
        return split_in_order(items, data)
    place = (fingerprints(keys) >> np.uint64(11)) / 2**53
    valid, test = place < data.valid_share, place >= 1 - data.test_share
    return [list(itertools.compress(items, chosen)) for chosen in (~valid & ~test, valid, test)]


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
    """In the order of SPLITS."""

    def after_word(at: int) -> int:
        if data.tokenizer == "word" and at and (word := WORD.match(text, at - 1)):
            return word.end()  # Half a word would not be in the vocabulary.
        return at

    test, valid = map(after_word, end_cuts(len(text), data))
    return [text[:test], text[valid:], text[test:valid]]


def tokenize(part: str | list[str], tokenizer: Tokenizer) -> Split:
    """A stream, or the documents of a list."""
    if isinstance(part, str):
        marked = END in part or (part and tokenizer.prefix)
        pieces = tokenizer.encode_stream([part]) if marked else [tokenizer.encode(part)]
        tokens = np.concatenate(list(pieces))
        first = tokenizer.count_bytes(int(tokens[0])) if len(tokens) else 0
        return Split(tokens, None, len(part.encode()) - first)
    if tokenizer.boundary is None:
        raise UserError("the vocabulary has no token that ends a line; use --data.mode stream")
    tokens = tokenizer.encode_documents(part)
    size = len("".join(part).encode()) + len(part)
    return Split(tokens, np.flatnonzero(tokens == tokenizer.boundary), size)


def needs_mark(prompt: str, tokenizer: Tokenizer, data: Data) -> bool:
    """Whether a boundary follows it. Else `1+1` and its answer `2` would read like `1+12`."""
    plain = tokenizer.kind in ("char", "byte", "word")  # To a pretrained model it would end a text.
    return bool(data.answer_field) and plain and prompt[-1:].isalnum()


def on_own_line(prompt: str, data: Data) -> str:
    """For a pretrained model, a line break is the mark between a record's prompt and its answer."""
    return prompt + "\n" * bool(data.answer_field and not prompt.endswith("\n"))


def tokenize_examples(examples: Sequence[Example], tokenizer: Tokenizer, data: Data) -> Split:
    """A prompt is encoded without its answer, so its ids are those that sampling will see."""
    for example in examples:
        if tokenizer.end == "\n" and "\n" in example.prompt + example.answer:
            raise UserError(
                f"{example.place} has a line break, which ends an example for this model; replace "
                "it with a space or another mark"
            )
    if isinstance(tokenizer, PretrainedTokenizer) and tokenizer.boundary is not None:
        tokens, boundaries, answers = as_pretrained(examples, tokenizer, data)
    else:
        tokens, boundaries, answers = between_boundaries(examples, tokenizer, data)
    size = sum(len(example.answer.encode()) + 1 for example in examples)
    split = Split(tokens, boundaries, size, answers)
    if not examples:
        return split
    return split._replace(longest=examples[int(split.lengths.argmax())].place)


def between_boundaries(
    examples: Sequence[Example], tokenizer: Tokenizer, data: Data
) -> tuple[NDArray, NDArray, NDArray]:
    """The `tokens`, `boundaries` and `answers` of a `Split`."""
    apart = tokenize([text for example in examples for text in example[:2]], tokenizer)
    assert apart.boundaries is not None
    inner, outer = apart.boundaries[1::2], apart.boundaries[::2]
    joined = np.array([not needs_mark(one.prompt, tokenizer, data) for one in examples], bool)
    removed = np.cumsum(joined)
    boundaries = outer - np.append(0, removed)
    answers = np.stack([inner + 1 - removed, boundaries[1:]], axis=1)
    return np.delete(apart.tokens, inner[joined]), boundaries, answers


def as_pretrained(
    examples: Sequence[Example], tokenizer: PretrainedTokenizer, data: Data
) -> tuple[NDArray, NDArray, NDArray]:
    """The same, for a model whose prompts start as its own tokenizer says, not at a boundary."""
    parts = [np.empty(0, tokenizer.dtype)]
    for first in range(0, len(examples), ENCODED_AT_ONCE):
        some = examples[first : first + ENCODED_AT_ONCE]
        prompts = tokenizer.encode_prompts([on_own_line(one.prompt, data) for one in some])
        answers = tokenizer.encode_batch([one.answer for one in some])
        for prompt, answer in zip(prompts, answers, strict=True):
            parts += [
                np.array(ids, tokenizer.dtype) for ids in (prompt, [*answer, tokenizer.boundary])
            ]
    edges = np.cumsum(list(map(len, parts)))
    return np.concatenate(parts), edges[::2], np.stack([edges[1::2], edges[2::2] - 1], axis=1)


def data_hash(content: str, tokenizer: Tokenizer) -> str:
    digest = hashlib.sha256(content.encode())
    digest.update(json.dumps(tokenizer.describe()).encode())
    return digest.hexdigest()
