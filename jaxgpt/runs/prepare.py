"""Tokenizing a corpus once, into a folder that training maps into memory."""

import contextlib
import functools
import hashlib
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from tqdm import tqdm

from jaxgpt.config import Config, Data, anchor_paths, override
from jaxgpt.data import corpus
from jaxgpt.data.corpus import MANIFEST, SPLITS, VOCABULARY, Manifest, Part
from jaxgpt.data.dataset import data_hash
from jaxgpt.data.reading import check_encoding, tidy
from jaxgpt.data.sources import Reader, list_files
from jaxgpt.data.survey import Survey
from jaxgpt.data.tokenfiles import checksum, remembered
from jaxgpt.data.tokenizers import Tokenizer, fixed_tokenizer
from jaxgpt.errors import UserError
from jaxgpt.storage.files import PARTIAL, own, sync, write_json

log = logging.getLogger("jaxgpt")

HELD_OUT = 2_000_000


class Prepared(NamedTuple):
    """`tokens` counts all splits together, and `splits` each of them."""

    path: Path
    tokens: int
    splits: dict[str, int]
    documents: int
    vocab_size: int


def prepare(
    sources: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    tokenizer: str | Path = "bpe",
    field: str = "text",
    held_out: int = HELD_OUT,
    quiet: bool = False,
    **settings: Any,
) -> Prepared:
    """Tokenize files, folders and URLs into `out`, for `train`. Repeating it changes nothing.

    `field` names the text in JSON Lines and Parquet. `held_out` bounds the characters of each
    held-out split. `settings` are the `data` keys `vocab_size`, `valid`, `test`, `split` and
    `encoding`. Without `split`, a folder that already exists keeps its own.
    """
    changes = anchor_paths({"data": {**settings, "tokenizer": tokenizer}}, Path.cwd())
    data = override(Config(), {"data.mode": "stream"} | changes).data
    check_encoding(data.encoding)
    fixed = fixed_tokenizer(data)
    if data.mode != "stream" or (fixed.kind if fixed else data.tokenizer) in ("word", "ids"):
        raise UserError("prepare makes one stream of bpe, byte, char or a tokenizer.json's tokens")
    if held_out < 1:
        raise UserError(f"--held-out cannot be {held_out}; give 1 or more")
    files = list_files([sources] if isinstance(sources, str | os.PathLike) else sources)
    reader = Reader(files, data.encoding, field, fixed.tidy if fixed else tidy)
    folder, shown = Path(out), functools.partial(with_progress, quiet=quiet)

    with own(folder, MANIFEST, "prepared corpus"):
        earlier = corpus.read_manifest(folder)
        if earlier and "split" not in settings and earlier.settings.get("split") == "end":
            log.info("%s keeps its data.split, which is end.", folder)
            data = msgspec.structs.replace(data, split="end")
        survey = Survey(shown(reader.read(), "reading"), data, held_out)
        manifest = Manifest(
            corpus.FORMAT,
            settings=stored_settings(data, held_out),
            input_sha256=data_hash(survey.sha256, fixed) if fixed else survey.sha256,
            documents=survey.documents,
        )
        if earlier and is_done(folder, earlier, manifest):
            manifest = earlier
        else:
            if data.tokenizer == "bpe":
                log.info("Learning a vocabulary of up to %d tokens.", data.vocab_size)
            learned = fixed or survey.fit_tokenizer()
            text = unchanged(shown(reader.read(), "encoding", survey.length), survey)
            write_corpus(folder, manifest, learned, survey.spans.divide(text))
    splits = {name: part.tokens for name, part in manifest.parts.items()}
    return Prepared(folder, sum(splits.values()), splits, manifest.documents, manifest.vocab_size)


def stored_settings(data: Data, held_out: int) -> dict[str, Any]:
    names = ["tokenizer", *["vocab_size"] * (data.tokenizer == "bpe"), "valid", "test", "split"]
    return {name: getattr(data, name) for name in names} | {"held_out": held_out}


def is_done(folder: Path, earlier: Manifest, wanted: Manifest) -> bool:
    """A finished corpus is never replaced by another; a damaged one is made again."""
    if not earlier.parts:
        return False
    changes = [
        f"{key} was {earlier.settings[key]!r} and is now {value!r}"
        for key, value in wanted.settings.items()
        if earlier.settings.get(key, value) != value
    ]
    if changes or earlier.input_sha256 != wanted.input_sha256:
        reason = "; ".join(changes) or "the text or the tokenizer has changed"
        raise UserError(f"{folder} holds another corpus ({reason}); choose another --out")
    with contextlib.suppress(UserError):
        corpus.open_prepared(folder, earlier)
        return True
    log.warning("%s is damaged, so it is made again.", folder)
    return False


def with_progress(
    passages: Iterable[str], label: str, total: int | None = None, *, quiet: bool
) -> Iterator[str]:
    hidden = quiet or None  # None: only on a terminal.
    options: dict[str, Any] = {"unit": " characters", "unit_scale": True, "leave": False}
    with tqdm(desc=label, total=total, disable=hidden, **options) as bar:
        for passage in passages:
            yield passage
            bar.update(len(passage))


def unchanged(passages: Iterable[str], survey: Survey) -> Iterator[str]:
    digest = hashlib.sha256()
    for passage in passages:
        digest.update(passage.encode())
        yield passage
    if digest.hexdigest() != survey.sha256:
        raise UserError("a source changed while it was being read; repeat the command")


def write_corpus(
    folder: Path, manifest: Manifest, tokenizer: Tokenizer, pieces: Iterable[tuple[str, str]]
) -> None:
    """The manifest comes first, to claim the folder, and again last, to complete it."""
    write_json(folder / MANIFEST, msgspec.to_builtins(manifest))
    partials = {name: folder / f".{name}.bin{PARTIAL}" for name in SPLITS}
    try:
        parts = write_parts(partials, tokenizer, pieces)
        if parts["train"].tokens < 2:
            raise UserError(
                f"the training part has {parts['train'].tokens} tokens and needs 2; give more "
                "text, or hold none out: --data.valid 0 --data.test 0"
            )
        for name, partial in partials.items():
            sync(partial)
            parts[name].sha256 = remembered(checksum, partial.replace(folder / f"{name}.bin"))
    finally:
        for partial in partials.values():
            partial.unlink(missing_ok=True)
    write_json(folder / VOCABULARY, tokenizer.describe())
    sync(folder)
    manifest.vocab_size, manifest.dtype = tokenizer.vocab_size, tokenizer.dtype.name
    manifest.vocabulary_sha256, manifest.parts = checksum(folder / VOCABULARY), parts
    write_json(folder / MANIFEST, msgspec.to_builtins(manifest))


def write_parts(
    paths: dict[str, Path], tokenizer: Tokenizer, pieces: Iterable[tuple[str, str]]
) -> dict[str, Part]:
    """A split is encoded as one text, so the held-out pieces wait until training's are done."""
    with contextlib.ExitStack() as stack:
        options: dict[str, Any] = {"encoding": "utf-8", "newline": "", "suffix": PARTIAL}
        waiting = {
            name: stack.enter_context(
                tempfile.SpooledTemporaryFile(2**24, "w+", dir=str(paths[name].parent), **options)
            )
            for name in ("valid", "test")
        }

        def training() -> Iterator[str]:
            for name, text in pieces:
                if name in waiting:
                    waiting[name].write(text)
                else:
                    yield text

        parts = {"train": write_part(paths["train"], tokenizer, training())}
        for name, file in waiting.items():
            file.seek(0)
            blocks = iter(functools.partial(file.read, 2**18), "")
            parts[name] = write_part(paths[name], tokenizer, blocks)
    return parts


def write_part(path: Path, tokenizer: Tokenizer, texts: Iterable[str]) -> Part:
    part = Part()

    def measured(text: str) -> str:
        part.bytes += len(text.encode())
        return text

    with path.open("wb") as file:
        for ids in tokenizer.encode_stream(map(measured, texts)):
            if len(ids) and not part.tokens:  # The first token is not predicted.
                part.bytes -= tokenizer.count_bytes(int(ids[0]))
            part.tokens += len(ids)
            file.write(ids.astype(ids.dtype.newbyteorder("<"), copy=False).data)
    return part
