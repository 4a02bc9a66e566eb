"""Subword tokenizers: any tokenizer.json, and byte-level BPE learned from a text."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxgpt.data.reading import END, passages, tidy
from jaxgpt.data.tokenizer_base import Tokenizer
from jaxgpt.errors import UserError, require

# A tokenizer.json does not say which token ends a text; these are its usual names.
END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "[EOS]", "[SEP]")
# Many tokenizers treat the start of a text specially. This stands in for whatever came before.
ANCHOR = "a"
# The library needs about a hundred bytes of memory for each character that it is given.
BATCH_CHARACTERS = 2**18 * min(os.cpu_count() or 1, 16)
# Learning needs about 130 bytes for each byte of the distinct words. In Chinese that is all text.
DISTINCT_BYTES = 5 * 2**20


class Passage(NamedTuple):
    """Part of a document: it `continues` from the part before, and is `closed` by a boundary."""

    text: str
    continues: bool
    closed: bool = False


class SubwordTokenizer(Tokenizer):
    """A tokenizer.json, given as its text. By default the boundary is its end-of-text token."""

    kind = "subword"

    def __init__(self, definition: str, boundary: int | None = None) -> None:
        library = require("tokenizers", "bpe")
        try:
            self.engine = library.Tokenizer.from_str(protect_end_tokens(definition, boundary))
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
        self.usual_boundary = next((ids[name] for name in END_OF_TEXT if name in ids), None)
        self.boundary = self.usual_boundary if boundary is None else boundary
        self.end = "\n" if self.boundary is None else END
        self.byte_level = isinstance(self.engine.decoder, library.decoders.ByteLevel)
        [self.anchor] = self.encode_batch([ANCHOR])

    def tidy(self, text: str) -> str:
        return text

    def encode_batch(self, texts: list[str], engine: Any = None) -> list[list[int]]:
        try:
            encodings = (engine or self.engine).encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:
            raise UserError(f"the tokenizer cannot encode this text ({error})") from None
        return [encoding.ids for encoding in encodings]

    def encode_passages(self, parts: Iterable[Passage]) -> Iterator[NDArray]:
        """The ids of the parts, a batch at a time. The library spreads each over all cores."""
        for batch in in_batches(parts):
            leads = [part.continues and part.text[:1].isspace() for part in batch]
            texts = [ANCHOR * lead + part.text for part, lead in zip(batch, leads, strict=True)]
            ids: list[int | None] = []
            for part, lead, own in zip(batch, leads, self.encode_batch(texts), strict=True):
                ids += own[len(self.anchor) * lead :]
                ids += [self.boundary] * part.closed
            yield np.array(ids, self.dtype)

    def joined(self, parts: Iterable[Passage]) -> NDArray:
        return np.concatenate([np.empty(0, self.dtype), *self.encode_passages(parts)])

    def encode(self, text: str) -> NDArray:
        return self.joined(Passage(part, i > 0) for i, part in enumerate(passages([text])))

    def encode_documents(self, documents: Sequence[str]) -> NDArray:
        return self.joined(in_documents([END.join(["", *documents, ""])]))

    def encode_stream(self, blocks: Iterable[str]) -> Iterator[NDArray]:
        if self.boundary is None:
            blocks = (block.replace(END, "\n") for block in blocks)
        return self.encode_passages(in_documents(blocks))

    def decode(self, ids: Sequence[int], before: str = "") -> str:
        lead = self.anchor if before else []
        text, skipped = (
            self.engine.decode(row, skip_special_tokens=False)
            for row in ([*lead, *map(int, ids)], lead)
        )
        return text[len(skipped) :]

    def count_bytes(self, token: int, before: str = "") -> int:
        piece = self.engine.id_to_token(token) or ""
        if token == self.boundary or re.fullmatch("<0x..>", piece):
            return 1
        # A byte-level vocabulary spells each byte with one character.
        return len(piece) if self.byte_level else super().count_bytes(token, before)

    def describe(self) -> dict[str, Any]:
        own = {} if self.boundary == self.usual_boundary else {"boundary": self.boundary}
        return {"kind": self.kind, "definition": self.definition, **own}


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
        parts = [part for text in texts for part in passages([text])]
        while len(parts) > 1 and too_varied(parts):
            parts = parts[::2]
        engine.train_from_iterator(parts, trainer)
        return cls(engine.to_str())

    def tidy(self, text: str) -> str:
        return tidy(text)


def too_varied(texts: Iterable[str]) -> bool:
    seen: set[str] = set()
    size = 0
    for text in texts:
        new = set(text.split()) - seen
        seen |= new
        if (size := size + len("".join(new).encode())) > DISTINCT_BYTES:
            return True
    return False


def in_documents(blocks: Iterable[str]) -> Iterator[Passage]:
    continues = False
    for passage in passages(blocks):
        *closed, rest = passage.split(END)
        for text in closed:
            yield Passage(text, continues, closed=True)
            continues = False
        yield Passage(rest, continues)
        continues = bool(rest)


def in_batches(parts: Iterable[Passage]) -> Iterator[list[Passage]]:
    batch, size = [], 0
    for part in parts:
        batch.append(part)
        size += len(part.text) + 16
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def protect_end_tokens(definition: str, boundary: int | None) -> str:
    """A definition in which no text encodes as an end-of-text token."""
    content = json.loads(definition)
    for token in content.get("added_tokens", []):
        token["special"] |= token["content"] in END_OF_TEXT or token["id"] == boundary
    if content["model"].get("type") == "Unigram":  # It lists special tokens as the likeliest.
        special = {token["content"] for token in content["added_tokens"] if token["special"]}
        lowest = min(score for _, score in content["model"]["vocab"])
        content["model"]["vocab"] = [
            [piece, (lowest - 10) * len(piece) if piece in special else score]
            for piece, score in content["model"]["vocab"]
        ]
    return json.dumps(content)
