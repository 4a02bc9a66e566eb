"""The one reader: files of any format, as a stream of documents, a list or examples."""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from jaxgpt.config import Data, is_url
from jaxgpt.data.corpus import MANIFEST
from jaxgpt.data.downloads import download
from jaxgpt.data.reading import (
    BUNDLED_NAMES,
    END,
    MAX_LINE,
    check_encoding,
    check_lines,
    check_size,
    decoded,
    documents,
    label,
    line_of,
    long_line,
    passages,
    tidy,
)
from jaxgpt.errors import UserError

FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".json": "json",
    ".parquet": "parquet",
}
# The files that show a folder to be a corpus, a run or a study.
OUR_FOLDERS = ({MANIFEST}, {"manifest.json", "config.toml"}, {"study.json", "sources.json"})


class Example(NamedTuple):
    prompt: str
    answer: str
    place: str


def ending(path: str | Path) -> str:
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def list_files(sources: Sequence[str]) -> list[Path]:
    """The files that are named, in that order; a folder's by name, whatever the file system."""
    files = []
    for source in sources:
        path = download(source) if is_url(source) else Path(source)
        if not source:
            raise UserError("a file name is empty; name a file or a folder")
        try:
            path.stat()
        except OSError as error:
            raise UserError(f"cannot read {source}: {error.strerror}; check the path") from None
        found = sorted(walk(path), key=lambda file: file.parts) if path.is_dir() else [path]
        if not found:
            raise UserError(
                f"{source} holds no files to read; name a folder of text, or one that jaxgpt "
                "prepare has finished"
            )
        files += found
    return files


def walk(folder: Path) -> Iterator[Path]:
    """Without hidden names and the folders that jaxgpt makes."""

    def refuse(error: OSError) -> NoReturn:
        raise UserError(f"cannot read {error.filename}: {error.strerror}")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        if any(markers.issubset(names) for markers in OUR_FOLDERS):
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths = (Path(parent, name) for name in names if not name.startswith("."))
        yield from filter(Path.is_file, paths)


def separator_line(separator: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![^\r\n])[ \t\ufeff]*{re.escape(separator)}[ \t]*(?![^\r\n])")


def separated(blocks: Iterable[str], separator: str) -> Iterator[tuple[int, str]]:
    """Text with the number of its document. The line ends round a separator belong to it."""
    number, begun, held = 0, True, ""
    for block in blocks:
        found = separator and separator in block
        for index, piece in enumerate(separator_line(separator).split(block) if found else [block]):
            if index:
                number, begun, held = number + 1, False, ""
            piece = piece if begun else piece.lstrip("\r\n")
            if body := piece.rstrip("\r\n"):
                yield number, held + body
                begun, held = True, ""
            held += piece[len(body) :]
    if not number:
        yield number, held


class Reader(NamedTuple):
    """A record is a document, as is a text file or each part of one between separators."""

    files: list[Path]
    data: Data
    tidy: Callable[[str], str] = tidy
    own: bool = True
    """Whether these are the files of `data.path`, which its format and field describe."""
    quiet: bool = False
    whole: bool = True
    """Whether all of it goes into memory."""
    tables_as_text: bool = False
    """As a corpus of format 1 read CSV."""

    @classmethod
    def of(cls, data: Data, other: str | None = None) -> "Reader":
        """For the training data, or for an `other` source that is read by the same settings."""
        check_encoding(data.encoding)
        if other is not None:
            return cls(list_files([other]), data, own=False)
        files = list_files(data.paths or [str(BUNDLED_NAMES)])
        held_out = {file.resolve() for file in list_files(list(data.held_out_files.values()))}
        if any(map(os.path.isdir, data.paths)):  # A folder may hold its own held-out files.
            files = [file for file in files if file.resolve() not in held_out]
        return cls(files, data)

    def format(self, path: Path) -> str:
        data = self.data
        if data.format != "auto" and (self.own or ending(path) in map(ending, data.paths)):
            return data.format
        format = FORMATS.get(ending(path), "text")
        return "text" if format == "csv" and self.tables_as_text else format

    def checked_files(self) -> list[Path]:
        if self.whole:
            check_size(sum(file.stat().st_size for file in self.files), self.name)
        plain = all(self.format(file) == "text" for file in self.files)
        if self.data.field and self.own and plain and not self.tables_as_text:
            raise self.no_fields(self.name, "data.field")
        return self.files

    def no_fields(self, name: str, key: str) -> UserError:
        return UserError(
            f"{name} is read as plain text, which has no {key}; give CSV, JSON or Parquet, with "
            "--data.format if the file's ending does not say which"
        )

    @property
    def name(self) -> str:
        more = f" and {len(self.files) - 1} more" if len(self.files) > 1 else ""
        return (label(self.files[0]) if self.files else "the data") + more

    def text(self, path: Path) -> Iterator[str]:
        """In blocks that end with a line, unless that is vast."""
        size = 0
        for block in decoded(path, self.data.encoding, lambda f: f.read(2**18) + f.readline(2**18)):
            if self.whole:  # Of a packed file, the size shows only now.
                check_size(size := size + len(block), label(path))
            yield block

    def records(self, path: Path) -> Iterator[tuple[str, list[str]]]:
        from jaxgpt.data.records import Fields, read_records  # Plain text has no need of them.

        fields, size = Fields(self.data.field, self.data.answer_field, self.own, self.quiet), 0
        for place, texts in read_records(path, self.format(path), self.data.encoding, fields):
            if self.whole:
                check_size(size := size + sum(map(len, texts)), place.partition(" of ")[2])
            yield place, list(map(self.tidy, texts))

    def documents(self, path: Path) -> Iterator[Iterable[str]]:
        """Each in parts, so that no file is ever held."""
        if self.format(path) != "text":
            yield from (texts[:1] for _, texts in self.records(path))
            return
        pieces = separated(self.text(path), self.data.separator)
        for _, document in itertools.groupby(pieces, key=lambda piece: piece[0]):
            yield map(self.tidy, passages(text for _, text in document))

    def blocks(self) -> Iterator[str]:
        """All documents, with `END` between them."""
        latest = None
        found = (document for path in self.checked_files() for document in self.documents(path))
        for number, document in enumerate(found):
            for text in filter(None, document):
                yield text if latest in (None, number) else END + text
                latest = number

    def read(self) -> Iterator[str]:
        return passages(self.blocks())

    def listed(self, path: Path, any_lines: bool) -> str:
        """A text file whose lines are items. A separator leaves a blank line."""
        text = self.tidy("".join(self.text(path)))
        if not any_lines:
            check_lines(text, label(path))
        separator = self.data.separator
        return separator_line(separator).sub("", text) if separator and separator in text else text

    def items(self, any_lines: bool) -> list[str]:
        """The documents of a list."""
        items = []
        for path in self.checked_files():
            if self.format(path) == "text":
                items += documents(self.listed(path, any_lines))
                continue
            for place, texts in self.records(path):
                items.append(item := texts[0].strip())
                if "\n" in item:
                    raise UserError(
                        f"{place} has a line break, which would end an item of a list; remove "
                        "it, or train on running text with --data.mode stream"
                    )
                if len(item) > MAX_LINE and not any_lines:
                    raise long_line(place)
        return items

    def examples(self) -> list[Example]:
        examples = []
        for path in self.checked_files():
            rows: Iterable[tuple[str, list[str]]]
            if self.format(path) != "text":
                rows = self.records(path)
            elif self.data.answer_field:
                raise self.no_fields(label(path), "data.answer_field")
            else:
                lines = enumerate(self.listed(path, any_lines=False).split("\n"), 1)
                rows = ((line_of(number, path), [line]) for number, line in lines if line.strip())
            examples += [self.example(place, *texts) for place, texts in rows]
        return examples

    def example(self, place: str, prompt: str, answer: str = "") -> Example:
        if mark := self.tidy(self.data.answer_after):
            # The mark may end in a space or be a tab, so the line's end is trimmed afterwards.
            before, found, answer = prompt.rstrip("\r\n").rpartition(mark)
            if not found:
                raise UserError(
                    f"{place} has no {mark!r}, so it has no answer; correct or remove it, or "
                    "change --data.answer-after"
                )
            prompt, answer = (before + mark).lstrip(), answer.rstrip()
        for name, text in (("answer", answer), ("prompt", prompt)):
            if not text.strip():
                raise UserError(f"{place} has an empty {name}; fill it in, or remove the example")
        return Example(prompt, answer, place)
