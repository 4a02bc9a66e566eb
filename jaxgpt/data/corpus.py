"""Folders of token files: those that `prepare` writes, and nanoGPT's."""

import json
import logging
import math
import os
import pickletools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from jaxgpt.config import Data
from jaxgpt.data.tokenfiles import checksum, map_tokens, remembered, tally
from jaxgpt.data.tokenizers import (
    CharTokenizer,
    IdTokenizer,
    Tokenizer,
    fixed_tokenizer,
    names_file,
    read_tokenizer,
)
from jaxgpt.errors import UserError

log = logging.getLogger("jaxgpt")

FORMAT = 2
MANIFEST = "prepared.json"
VOCABULARY = "vocabulary.json"
SPLITS = ("train", "valid", "test")
# How the names of the pickle opcodes for small integers and for strings end.
CONSTANTS = ("INT", "INT1", "INT2", "UNICODE")


class Part(msgspec.Struct):
    tokens: int = 0
    bytes: int = 0
    sha256: str = ""


class Manifest(msgspec.Struct):
    """`parts` stays empty until every file is whole."""

    format: int
    program: str = "jaxgpt"
    settings: dict[str, Any] = {}
    input_sha256: str = ""
    documents: int = 0
    vocab_size: int = 0
    vocabulary_sha256: str = ""
    dtype: str = ""
    parts: dict[str, Part] = {}
    began_in_format: int = FORMAT


class Stored(NamedTuple):
    """A split on disk. `bytes` is NaN when the text of the ids is unknown."""

    tokens: NDArray
    bytes: float
    sha256: str


def is_corpus(path: object) -> bool:
    """Whether it is a folder of tokens, and not one of text."""
    if not isinstance(path, str) or not path:
        return False
    # Unlike Path.exists, this never raises. The reader says what is wrong with a path.
    return any(map(os.path.exists, (Path(path, n) for n in (MANIFEST, "train.bin", "val.bin"))))


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST
    if not path.exists():
        return None
    try:
        manifest = msgspec.json.decode(path.read_bytes(), type=Manifest)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise UserError(f"{path} is unreadable ({error}); prepare into a new folder") from None
    if manifest.format not in (1, FORMAT):
        raise UserError(f"{folder} has format {manifest.format}, not {FORMAT}; upgrade jaxgpt")
    if manifest.format == 1:  # It has no other way to split.
        manifest.settings["split"], manifest.began_in_format = "end", 1
    return manifest


def corpus_settings(folder: Path, given: dict[str, Any]) -> dict[str, Any]:
    """The settings that a folder has already settled. The `given` ones must agree."""
    manifest = read_manifest(folder)
    settled: dict[str, Any] = {"data.mode": "stream"}
    if manifest:
        names = ("tokenizer", "vocab_size", "valid", "test", "split")
        settled |= {f"data.{k}": v for k, v in manifest.settings.items() if k in names}
    for key, value in settled.items():
        if given.get(key, value) != value:
            raise UserError(
                f"{folder} is already tokenized, with {key} {value!r} and not {given[key]!r}; "
                "leave the setting out, or prepare the text again"
            )
    if manifest:
        return settled
    if given.keys() & {"data.valid", "data.test"} or given.get("data.split") == "content":
        log.warning("%s is already split, so data.valid, test and split have no effect.", folder)
    return settled | {"data.split": "end"}


def open_corpus(data: Data, tokenizer: Tokenizer | None) -> tuple[Tokenizer, list[Stored]]:
    """The folder's tokenizer, which must be `tokenizer` if that is given, and its splits."""
    folder = Path(data.paths[0])
    try:
        if manifest := read_manifest(folder):
            own, splits = open_prepared(folder, manifest)
            if not tokenizer and data.tokenizer not in ("char", manifest.settings["tokenizer"]):
                log.warning("%s has its own tokenizer, so data.tokenizer has no effect.", folder)
        else:
            own, splits = open_nanogpt(data, tokenizer)
    except OSError as error:
        raise UserError(f"cannot read {error.filename or folder}: {error.strerror}") from None
    if tokenizer and vocabulary_of(tokenizer) != vocabulary_of(own):
        raise UserError(
            f"{folder} was made with another tokenizer than the model's; prepare its text again "
            f"with --data.tokenizer RUN/{VOCABULARY}"
        )
    if data.mode != "stream":
        raise UserError(f"{folder} is one stream of tokens; set data.mode to stream")
    return tokenizer or own, splits


def vocabulary_of(tokenizer: Tokenizer) -> Any:
    """What decides the ids, however the tokenizer was saved."""
    description = tokenizer.describe()
    if "definition" not in description:
        return description
    model = json.loads(description["definition"])["model"]
    return tokenizer.vocab_size, tokenizer.boundary, model["vocab"]


def open_prepared(folder: Path, manifest: Manifest) -> tuple[Tokenizer, list[Stored]]:
    if not manifest.parts:
        raise UserError(f"{folder} is not finished; repeat its jaxgpt prepare command")
    sums = {f"{name}.bin": manifest.parts[name].sha256 for name in SPLITS}
    # A file with the right checksum holds no id outside the vocabulary.
    for name, expected in {VOCABULARY: manifest.vocabulary_sha256, **sums}.items():
        if not (folder / name).is_file() or remembered(checksum, folder / name) != expected:
            raise UserError(
                f"{folder / name} is missing or damaged; repeat its jaxgpt prepare command"
            )
    dtype = np.dtype(manifest.dtype).newbyteorder("<")
    splits = [
        Stored(map_tokens(folder / name, dtype), manifest.parts[split].bytes, sums[name])
        for split, name in zip(SPLITS, sums, strict=True)
    ]
    return read_tokenizer(folder / VOCABULARY), splits


def open_nanogpt(data: Data, given: Tokenizer | None) -> tuple[Tokenizer, list[Stored]]:
    folder = Path(data.paths[0])
    paths = [folder / "train.bin", folder / "val.bin"]
    if not all(path.is_file() for path in paths):
        raise UserError(
            f"{folder} is a folder, but neither a prepared one nor one with nanoGPT's train.bin "
            "and val.bin; name a file, or run: jaxgpt prepare FOLDER --out CORPUS"
        )
    arrays = [map_tokens(path, "<u2") for path in paths]
    tallies = [remembered(tally, path) for path in paths]
    tokenizer = nanogpt_tokenizer(data, given, max(map(len, tallies)))
    splits = []
    for path, tokens, counts in zip(paths, arrays, tallies, strict=True):
        if len(counts) > tokenizer.vocab_size:
            raise UserError(
                f"{path} holds the id {len(counts) - 1}, but the vocabulary has only "
                f"{tokenizer.vocab_size} tokens; name the tokenizer.json that made it with "
                "--data.tokenizer"
            )
        size = math.nan
        if len(tokens) and not isinstance(tokenizer, IdTokenizer):
            size = sum(n * tokenizer.count_bytes(i, " ") for i, n in enumerate(counts) if n)
            size -= tokenizer.count_bytes(int(tokens[0]), " ")
        splits.append(Stored(tokens, size, remembered(checksum, path)))
    return tokenizer, [*splits, Stored(np.empty(0, "<u2"), 0, "")]


def nanogpt_tokenizer(data: Data, given: Tokenizer | None, ids: int) -> Tokenizer:
    folder = Path(data.paths[0])
    if data.tokenizer == "byte" or names_file(data.tokenizer):
        named = given or fixed_tokenizer(data)
        assert named
        return named
    if (folder / "meta.pkl").exists():
        return CharTokenizer(listed_characters(folder / "meta.pkl"))
    if (folder / "tokenizer.json").exists():
        return read_tokenizer(folder / "tokenizer.json")
    if not given:
        log.warning(
            "%s does not say what its ids mean, so prompts and samples are numbers. For text, "
            "name the tokenizer.json that made it (for nanoGPT, GPT-2's) with --data.tokenizer.",
            folder,
        )
    return given or IdTokenizer(ids)


def constants(pickled: bytes) -> Iterator[Any]:
    """The numbers and strings of a pickle in order, also those that it repeats by reference."""
    memo: dict[Any, Any] = {}
    latest = None
    for code, argument, _ in pickletools.genops(pickled):
        if code.name == "MEMOIZE" or code.name.endswith("PUT"):
            memo[len(memo) if argument is None else argument] = latest
        elif code.name != "FRAME":
            literal = argument if code.name.endswith(CONSTANTS) else None
            latest = memo[argument] if code.name.endswith("GET") else literal
            if latest is not None:
                yield latest


def listed_characters(path: Path) -> list[str]:
    """nanoGPT's table `itos`, from the constants spelt out in a pickle, which is never loaded."""
    table: dict[int, str] = {}
    try:
        values = list(constants(path.read_bytes()))
        start = values.index("itos") + 1
        for number, piece in zip(values[start::2], values[start + 1 :: 2], strict=False):
            if not isinstance(number, int) or not isinstance(piece, str) or len(piece) != 1:
                break
            table[number] = piece
        characters = [table[number] for number in range(max(len(table), 1))]
    except (ValueError, KeyError):
        raise UserError(
            f"{path} does not list characters as nanoGPT's does, and a pickle is never loaded; "
            "name a tokenizer.json with --data.tokenizer"
        ) from None
    return characters
