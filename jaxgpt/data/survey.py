"""What one pass over a corpus finds out, and where that puts the splits."""

import hashlib
from collections.abc import Iterable, Iterator

from jaxgpt.config import Data
from jaxgpt.data.reading import END
from jaxgpt.data.tokenizers import Tokenizer, fit_tokenizer

# The most text that is kept for BPE to learn from.
SAMPLE_BYTES = 2**25


class Survey:
    """The length and hash of a text, and as much of it as a tokenizer needs to learn from."""

    def __init__(self, passages: Iterable[str], data: Data, held_out: int) -> None:
        self.data, self.documents = data, 1
        self.alphabet: set[str] = set()
        self.sample: list[tuple[int, bytes]] = []
        digest, length, stride, size = hashlib.sha256(), 0, 1, 0
        for index, passage in enumerate(passages):
            encoded = passage.encode()
            digest.update(encoded)
            if data.tokenizer == "char":
                self.alphabet.update(passage)
            if data.tokenizer == "bpe" and index % stride == 0:
                self.sample.append((length, encoded))
                size += len(encoded)
                if size > SAMPLE_BYTES:  # Thinning keeps it spread evenly over the whole.
                    self.sample, stride = self.sample[::2], 2 * stride
                    size = sum(len(kept) for _, kept in self.sample)
            length += len(passage)
            self.documents += passage.count(END)
        self.length, self.sha256 = length, digest.hexdigest()
        # The same order and places as for a file that is read whole, until `held_out` is reached.
        test, valid = (int(length * (1 - share)) for share in (data.valid + data.test, data.valid))
        valid_start = max(valid, length - held_out)
        test_start = valid_start - min(valid - test, held_out)
        self.spans = {
            "train": (0, test_start),
            "test": (test_start, valid_start),
            "valid": (valid_start, length),
        }

    def fit_tokenizer(self) -> Tokenizer:
        _, end = self.spans["train"]
        texts = (text.decode()[: end - start] for start, text in self.sample if start < end)
        training = [part for text in texts for part in text.split(END)]
        return fit_tokenizer(self.data, "".join(self.alphabet).replace(END, "\n"), training)

    def split(self, passages: Iterable[str]) -> Iterator[tuple[str, str]]:
        """The same text again, each piece with the name of its split."""
        at = 0
        for passage in passages:
            for name, (start, end) in self.spans.items():
                if text := passage[max(start - at, 0) : max(end - at, 0)]:
                    yield name, text
            at += len(passage)
