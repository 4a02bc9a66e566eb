"""What one pass over a corpus finds out, and where that puts the splits."""

import hashlib
from collections.abc import Iterable

from jaxgpt.config import Data
from jaxgpt.data.marks import Marks
from jaxgpt.data.reading import END
from jaxgpt.data.splits import TRAIN, content_spans, end_spans, plain
from jaxgpt.data.tokenizers import Tokenizer, fit_tokenizer
from jaxgpt.errors import UserError

# The most text that is kept for BPE to learn from.
SAMPLE_BYTES = 2**25


class Survey:
    """The length, hash and splits of a text, and as much of it as a tokenizer needs to learn."""

    def __init__(self, passages: Iterable[str], data: Data, held_out: int) -> None:
        self.data, self.documents = data, 1
        self.alphabet: set[str] = set()
        self.held_out: dict[str, str] = {}
        self.sample: list[tuple[int, bytes]] = []
        digest, marks, length, stride, size = hashlib.sha256(), Marks(), 0, 1, 0
        by_content = data.split == "content"
        for index, passage in enumerate(passages):
            encoded = passage.encode()
            digest.update(encoded)
            self.cover(passage)
            if data.tokenizer == "bpe" and index % stride == 0:
                self.sample.append((marks.length if by_content else length, encoded))
                size += len(encoded)
                if size > SAMPLE_BYTES:  # Thinning keeps it spread evenly over the whole.
                    self.sample, stride = self.sample[::2], 2 * stride
                    size = sum(len(kept) for _, kept in self.sample)
            if by_content:
                marks.add(plain(passage))
            length += len(passage)
            self.documents += passage.count(END)
        if not length:
            raise UserError("the sources hold no text; check the files, and --data.field")
        self.length, self.sha256 = length, digest.hexdigest()
        spans = content_spans(marks, data, held_out) if by_content else None
        self.spans = spans or end_spans(length, data, held_out)

    def cover(self, passage: str) -> None:
        """Make sure that the tokenizer has what this text needs."""
        if self.data.tokenizer == "char":
            self.alphabet.update(passage)
        elif END in passage:
            self.alphabet.add(END)

    def include(self, name: str, passages: Iterable[str]) -> None:
        """Take in a held-out file."""
        digest = hashlib.sha256()
        for passage in passages:
            digest.update(passage.encode())
            self.cover(passage)
        if digest.digest() == hashlib.sha256().digest():
            raise UserError(f"data.{name} holds no text; check the file")
        self.held_out[name] = digest.hexdigest()

    def fit_tokenizer(self) -> Tokenizer:
        parts = (part for at, text in self.sample for part in self.spans.cut(text.decode(), at))
        texts = [text for split, text in parts if split == TRAIN]
        if self.spans.by_content:  # The words at a seam are then those that training sees.
            texts = ["".join(texts)]
        training = [part for text in texts for part in text.split(END)]
        return fit_tokenizer(self.data, "".join(self.alphabet), training)
