"""Subword tokenizers: any tokenizer.json, and byte-level BPE learned from a text."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxgpt.data.reading import passages, read_text, tidy
from jaxgpt.data.tokenizers import Tokenizer
from jaxgpt.errors import UserError, require

# A tokenizer.json does not say which token ends a text; these are its usual names.
END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "[EOS]", "[SEP]")
# Many tokenizers treat the start of a text specially. This stands in for whatever came before.
ANCHOR = "a"
# The library needs about a hundred bytes of memory for each character that it is given.
BATCH_CHARACTERS = 2**20


class SubwordTokenizer(Tokenizer):
    """A tokenizer.json, given as its text. The boundary is its end-of-text token."""

    kind = "subword"

    def __init__(self, definition: str) -> None:
        library = require("tokenizers", "bpe")
        try:
            self.engine = library.Tokenizer.from_str(definition)
        except Exception as error:  # The library raises nothing narrower.
            raise UserError(f"not a tokenizer.json ({error}); check the file") from None
        self.definition = definition
        self.engine.no_truncation()
        self.engine.no_padding()
        self.engine.encode_special_tokens = True  # That is, as ordinary text.
        if getattr(self.engine.model, "dropout", None):
            self.engine.model.dropout = None
        ids = self.engine.get_vocab()
        if not ids:
            raise UserError("the tokenizer.json has no tokens; train it first")
        self.vocab_size = max(ids.values()) + 1
        self.boundary = next((ids[name] for name in END_OF_TEXT if name in ids), None)
        self.byte_level = isinstance(self.engine.decoder, library.decoders.ByteLevel)
        [self.anchor] = self.encode_batch([ANCHOR])

    @classmethod
    def from_file(cls, path: str | Path) -> "SubwordTokenizer":
        return cls(read_text(str(path), "utf-8-sig"))

    def tidy(self, text: str) -> str:
        return text

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        try:
            encodings = self.engine.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:
            raise UserError(f"the tokenizer cannot encode this text ({error})") from None
        return [encoding.ids for encoding in encodings]

    def encode_passages(self, parts: Sequence[tuple[str, bool]]) -> list[NDArray]:
        found = []
        for batch in bounded(parts):
            anchored = [goes_on and text[:1].isspace() for text, goes_on in batch]
            texts = [ANCHOR * flag + text for (text, _), flag in zip(batch, anchored, strict=True)]
            for ids, flag in zip(self.encode_batch(texts), anchored, strict=True):
                found.append(np.array(ids[len(self.anchor) * flag :], self.dtype))
        return found

    def encode(self, text: str) -> NDArray:
        parts = [(passage, index > 0) for index, passage in enumerate(passages([text]))]
        return np.concatenate([np.empty(0, self.dtype), *self.encode_passages(parts)])

    def encode_documents(self, documents: Sequence[str]) -> NDArray:
        end = np.array([self.boundary], self.dtype)
        encoded = self.encode_passages([(document, False) for document in documents])
        return np.concatenate([end, *itertools.chain(*zip(encoded, itertools.repeat(end)))])

    def decode(self, ids: Sequence[int], before: str = "") -> str:
        lead = self.anchor if before else []
        text, skipped = (
            self.engine.decode(row, skip_special_tokens=False)
            for row in ([*lead, *map(int, ids)], lead)
        )
        return text[len(skipped) :]

    def count_bytes(self, token: int) -> int:
        piece = self.engine.id_to_token(token)
        if self.byte_level:
            return len(piece)  # It spells each byte with one character.
        return 1 if re.fullmatch("<0x..>", piece) else super().count_bytes(token)

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind, "definition": self.definition}


class BpeTokenizer(SubwordTokenizer):
    """Byte-level BPE in GPT-2's manner, learned here from tidy text."""

    kind = "bpe"

    @classmethod
    def fit(cls, texts: Iterable[str], vocab_size: int) -> "BpeTokenizer":
        library = require("tokenizers", "bpe")
        engine = library.Tokenizer(library.models.BPE())
        engine.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
        engine.decoder = library.decoders.ByteLevel()
        trainer = library.trainers.BpeTrainer(
            vocab_size=vocab_size,
            min_frequency=2,
            special_tokens=[END_OF_TEXT[0]],
            initial_alphabet=library.pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        engine.train_from_iterator((part for text in texts for part in passages([text])), trainer)
        return cls(engine.to_str())

    def tidy(self, text: str) -> str:
        return tidy(text)


def bounded(parts: Iterable[tuple[str, bool]]) -> Iterator[list[tuple[str, bool]]]:
    batch, size = [], 0
    for part in parts:
        batch.append(part)
        size += len(part[0]) + 16
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
