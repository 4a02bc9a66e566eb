"""The rows of CSV, JSON and Parquet files, one at a time."""

import csv
import itertools
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxgpt.data.reading import END, decoded, label, line_of
from jaxgpt.errors import UserError, require

log = logging.getLogger("jaxgpt")

# A JSON array is parsed whole, and so is a line of JSON or a cell.
MAX_RECORD = 2**28
USUAL_FIELDS = ("text", "prompt")
USUAL_HEADERS = (*USUAL_FIELDS, "name", "names", "word", "words", "sentence", "title", "content")

Row = tuple[str, Sequence[object]]
"""Where it stands, with the value of its text and, if one is asked for, of its answer."""


class Fields(NamedTuple):
    """The columns or keys to read. An empty `text` leaves the choice to the file."""

    text: str
    answer: str
    insist: bool = True
    """Otherwise a file without `text` may choose too."""
    quiet: bool = False

    def among(self, names: Sequence[str], place: str, hint: str = "") -> list[str]:
        known = ", ".join(map(repr, names))[:200] or "nothing"

        def matches(name: str) -> list[str]:
            exact = [own for own in names if own == name]
            return exact or [own for own in names if own.strip().lower() == name.lower()]

        def find(name: str, flag: str) -> str:
            if len(found := matches(name)) != 1:
                fault = "more than one" if found else "no"
                raise UserError(
                    f"{place} has {fault} field {name!r} (it has {known}); name another with "
                    f"--data.{flag}{hint}"
                )
            return found[0]

        answer = [find(self.answer, "answer-field")] if self.answer else []
        if self.text and (self.insist or matches(self.text)):
            return [find(self.text, "field"), *answer]
        if usual := [name for name in USUAL_FIELDS[: 1 + len(answer)] if matches(name)]:
            return [find(usual[0], "field"), *answer]
        if len(others := [name for name in names if name not in answer]) != 1:
            raise UserError(
                f"{place} has no field 'text' (it has {known}); name the one to read with "
                f"--data.field{hint}"
            )
        if not self.quiet:
            log.info("Reading the field %r, which %s names.", others[0], place)
        return [*others, *answer]


def as_text(value: object, place: str, whole_numbers: bool) -> str:
    if value is None or (whole_numbers and type(value) is int):
        return "" if value is None else str(value)
    if not isinstance(value, str):
        raise UserError(
            f"{place} has {value!r:.40}, which is not text; quote it, or choose another field"
        )
    try:
        value.encode()
    except UnicodeEncodeError as error:
        half = ascii(value[error.start])
        raise UserError(f"{place} holds {half}, half of a character; remove that escape") from None
    return value.replace(END, "")


def lines(path: Path, encoding: str) -> Iterator[str]:
    for number, line in enumerate(decoded(path, encoding, lambda f: f.readline(MAX_RECORD)), 1):
        if len(line) == MAX_RECORD:
            raise too_long(line_of(number, path))
        yield line.removeprefix("\ufeff")  # Files that were joined have one at the start of each.


def too_long(what: str) -> UserError:
    return UserError(
        f"{what} is over the limit of {MAX_RECORD:,} characters; write one record per line, as "
        "jq -c '.[]' FILE does"
    )


def width(line: str, delimiter: str) -> int:
    return len(next(csv.reader([line], delimiter=delimiter), []))


def is_title(cell: str, below: list[str]) -> bool:
    """Taken for a header, a title would leave the true one among the data, in silence."""
    rows = [line for line in below if line.strip()] or [""]
    wider = any(all(width(row, delimiter) > 1 for row in rows) for delimiter in ",;\t")
    set_apart = " " in cell and not all(map(str.strip, below[:3]))
    # The next row is the header if it is a usual one, or a word that the title repeats.
    second = rows[0].strip(' \t\r\n"').lower()
    words = cell.lower().split()
    named = len(words) > 1 and (second in USUAL_HEADERS or {second, f"{second}s"} & set(words))
    return wider or set_apart or bool(named) or not cell[0].isalnum()


def csv_rows(path: Path, encoding: str, fields: Fields) -> Iterator[Row]:
    """The first line with text is the header, and has the delimiter."""
    source = lines(path, encoding)
    start = list(itertools.islice(source, 100))
    header = next((line for line in start if line.strip(' \t\r\n,;"')), "")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))

    choices = "\t,;" if ".tsv" in path.name.lower() else ",;\t"
    delimiter = max(choices, key=lambda own: width(header, own))
    spaced = f"{delimiter} " in header
    reader = csv.reader(
        itertools.chain(start, source), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    title = "; the first row must name the columns, so remove any title above it"
    names: list[str] = []
    columns: list[int] = []
    number = 1
    try:
        for cells in reader:
            place, number = line_of(number, path), reader.line_num + 1
            if not "".join(cells).strip():
                continue
            if not names:
                names = cells
                columns = list(map(names.index, fields.among(names, place, title)))
                unnamed = len(names) == 1 and names[0].lower() not in ("text", fields.text.lower())
                if unnamed and is_title(names[0].strip(), start[reader.line_num :]):
                    raise UserError(
                        f"{place} looks like a title; remove it, or if it names the one column, "
                        f"give --data.field {names[0]!r:.60}"
                    )
            elif len(cells) < len(names) or "".join(cells[len(names) :]).strip():
                raise UserError(
                    f"{place} has {len(cells)} cells and the header has {len(names)}; quote text "
                    f"that holds {delimiter!r}, and remove any title or footer"
                )
            else:
                yield place, [cells[column] for column in columns]
    except csv.Error as error:
        raise UserError(
            f"{line_of(number, path)} is not valid CSV ({error}); check its quotes"
        ) from None


def parsed(text: str, path: Path, first_line: int) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        place = line_of(first_line + getattr(error, "lineno", 1) - 1, path)
        raise UserError(
            f"{place} is not JSON ({getattr(error, 'msg', error)}); write one whole object per "
            "line, or one array"
        ) from None


def json_values(path: Path, encoding: str) -> Iterator[tuple[str, object]]:
    """Either ending is used for arrays and for JSON Lines, so a first [ tells them apart."""
    source, array = lines(path, encoding), True
    for number, line in enumerate(source, 1):
        if array and line.lstrip().startswith("["):
            parts, size = [line], len(line)
            for part in source:
                parts.append(part)
                if (size := size + len(part)) > MAX_RECORD:
                    raise too_long(f"the array in {label(path)}")
            items = parsed("".join(parts), path, number)
            assert isinstance(items, list)
            yield from ((f"item {n} of {label(path)}", item) for n, item in enumerate(items, 1))
        elif line := line.strip():
            array = False
            yield line_of(number, path), parsed(line, path, number)


def json_rows(values: Iterable[tuple[str, object]], fields: Fields) -> Iterator[Row]:
    keys: list[str] = []
    for place, value in values:
        if isinstance(value, str | None):
            yield place, [value, None][: 1 + bool(fields.answer)]
            continue
        if not isinstance(value, dict):
            raise UserError(
                f"{place} is not a JSON object or string; write one per line, or one array of them"
            )
        if not keys or not all(key in value for key in keys):
            # The first record chooses for all of them.
            chosen = fields._replace(text=keys[0], insist=True) if keys else fields
            keys = chosen.among(list(value), place)
        yield place, [value[key] for key in keys]


def parquet_rows(path: Path, fields: Fields) -> Iterator[Row]:
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    numbers = itertools.count(1)
    try:
        # By default a column's whole row group is read at once, and one may be gigabytes.
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            keys = fields.among(file.schema_arrow.names, str(path))
            for batch in file.iter_batches(256, columns=keys, use_threads=False):
                for row in zip(*(batch.column(key).to_pylist() for key in keys), strict=True):
                    yield f"row {next(numbers)} of {path}", row
    except (OSError, UnicodeError, arrow.ArrowException) as error:
        raise UserError(f"cannot read {path} as Parquet ({error}); check the file") from None


def read_records(
    path: Path, format: str, encoding: str, fields: Fields
) -> Iterator[tuple[str, list[str]]]:
    """Each record's place, and its text with any answer. Blank ones are left out, with a note."""
    if format == "parquet":
        rows = parquet_rows(path, fields)
    elif format == "csv":
        rows = csv_rows(path, encoding, fields)
    else:
        rows = json_rows(json_values(path, encoding), fields)
    blank, first = 0, ""
    for place, values in rows:
        texts = [as_text(value, place, bool(fields.answer)) for value in values]
        if any(map(str.strip, texts)):
            yield place, texts
        else:
            blank, first = blank + 1, first or place
    if blank and not fields.quiet:
        log.warning("Records without text are left out: %d, from %s on.", blank, first)
