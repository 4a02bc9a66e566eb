"""Many files of several formats, read as one text without ever holding it."""

import gzip
import io
import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn, TextIO

from jaxgpt.config import is_url
from jaxgpt.data.corpus import MANIFEST
from jaxgpt.data.downloads import download
from jaxgpt.data.reading import END, not_text, passages
from jaxgpt.errors import UserError, require

JSON_LINES = (".jsonl", ".ndjson", ".jsonlines", ".json")


def list_files(sources: Sequence[str | Path]) -> list[Path]:
    """The files that are named, in that order; a folder's by name, whatever the file system."""
    files = []
    for source in map(str, sources):
        path = download(source) if is_url(source) else Path(source).expanduser()
        if not source or not (path.is_file() or path.is_dir()):
            raise UserError(f"{source!r} is not a file or a folder; check the path")
        found = sorted(walk(path), key=lambda file: file.parts) if path.is_dir() else [path]
        if not found:
            raise UserError(f"{source} holds no files to read; name a folder of text")
        files += found
    return files


def walk(folder: Path) -> Iterator[Path]:
    """Without hidden names and prepared folders."""

    def refuse(error: OSError) -> NoReturn:
        raise UserError(f"cannot read {error.filename}: {error.strerror}")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        if MANIFEST in names:
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths = (Path(parent, name) for name in names if not name.startswith("."))
        yield from filter(Path.is_file, paths)


class Reader(NamedTuple):
    """A text file is one document, as is the `field` of each JSON line or Parquet row."""

    files: list[Path]
    encoding: str
    field: str
    tidy: Callable[[str], str]

    def read(self) -> Iterator[str]:
        """All documents, with `END` between them, in passages."""
        return passages(self.blocks())

    def blocks(self) -> Iterator[str]:
        latest = None
        documents = (document for path in self.files for document in self.documents(path))
        for number, document in enumerate(documents):
            for text in filter(None, map(self.tidy, document)):
                yield text if latest in (None, number) else END + text
                latest = number

    def documents(self, path: Path) -> Iterator[Iterable[str]]:
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        if suffix == ".parquet":
            records = self.rows(path)
        elif suffix in JSON_LINES:
            records = self.lines(path)
        else:
            yield passages(self.text(path, lambda file: file.read(2**18)))
            return
        yield from ([text.replace(END, "")] for text in records if text and not text.isspace())

    def text(self, path: Path, read: Callable[[TextIO], str]) -> Iterator[str]:
        try:
            raw = gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # noqa: SIM115
            with io.TextIOWrapper(raw, self.encoding, newline="") as file:
                while block := read(file):
                    if "\0" in block:
                        raise not_text(str(path), self.encoding, "it holds NUL bytes")
                    yield block
        except UnicodeError as error:
            raise not_text(str(path), self.encoding, getattr(error, "reason", str(error))) from None
        except (OSError, EOFError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or error
            raise UserError(f"cannot read {path}: {reason}; check the file") from None

    def lines(self, path: Path) -> Iterator[str | None]:
        for number, line in enumerate(self.text(path, lambda file: file.readline()), 1):
            # Files that were joined have a byte-order mark at the start of each.
            if line := line.removeprefix("\ufeff").strip():
                try:
                    yield self.text_of(line)
                except UserError as error:
                    raise UserError(f"line {number} of {path} {error}") from None

    def text_of(self, line: str) -> str | None:
        if line.startswith("["):
            raise UserError("starts a list; write one object per line, as jq -c '.[]' FILE does")
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise UserError(f"is not JSON ({reason}); write one whole object per line") from None
        if isinstance(record, str):
            record = {self.field: record}
        if not isinstance(record, dict):
            raise UserError("is not a JSON object; write one object per line")
        if self.field not in record:
            raise UserError(self.no_field(record))
        if not isinstance(text := record[self.field], str | None):
            raise UserError(f"has a {self.field!r} that is not text; choose another --field")
        try:
            (text or "").encode()
        except UnicodeError as error:
            half = ascii(error.object[error.start])  # type: ignore[attr-defined]
            raise UserError(f"holds {half}, half of a character; remove that escape") from None
        return text

    def rows(self, path: Path) -> Iterator[str | None]:
        arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
        try:
            # By default a column's whole row group is read at once, and one may be gigabytes.
            with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
                if self.field not in file.schema_arrow.names:
                    raise UserError(f"{path} {self.no_field(file.schema_arrow.names)}")
                for batch in file.iter_batches(256, columns=[self.field], use_threads=False):
                    texts = batch.column(0).to_pylist()
                    if not all(isinstance(text, str | None) for text in texts):
                        raise UserError(
                            f"{path} has a {self.field!r} that is not text; choose another --field"
                        )
                    yield from texts
        except (OSError, UnicodeError, arrow.ArrowException) as error:
            raise UserError(f"cannot read {path} as Parquet ({error}); check the file") from None

    def no_field(self, names: Iterable[str]) -> str:
        known = ", ".join(map(repr, names))[:200] or "nothing"
        return f"has no field {self.field!r} (it has {known}); name the text's with --field"
