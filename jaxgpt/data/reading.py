"""From bytes to tidy text."""

import gzip
import io
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TextIO

from jaxgpt.config import is_url
from jaxgpt.data.downloads import download
from jaxgpt.errors import UserError

BUNDLED_NAMES = Path(__file__).with_name("names.txt")
MAX_BYTES = 2**30
# The name of a file that holds one split of data from Python.
FROM_PYTHON = re.compile(r"(train|valid|test)-[0-9a-f]{16}\.py\.(jsonl|npy)")
# A step trains on whole lines, and cannot be interrupted.
MAX_LINE = 2**16
# What stands between the documents of a corpus while it is read. No text file holds it.
END = "\0"
PASSAGE = 2**14
# Places to cut a text, best first. Common tokenizers join nothing across the first kind, and
# `tidy` nothing across any of them (U+1160 to U+11FF end a Hangul syllable).
SEAMS = tuple(
    map(re.compile, (r"(?<=\S) |(?<=\w)[\r\n]", r"(?<=\S)\s", r"(?<!\r)[^\W\u1160-\u11ff]"))
)


def tidy(text: str) -> str:
    """Remove what differs between editors: byte-order mark, line ends, decomposed accents."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", text)


def documents(text: str) -> list[str]:
    """The lines of a list, without blank ones and without the spaces round each."""
    return list(filter(None, map(str.strip, text.split("\n"))))


def check_lines(text: str, source: str) -> None:
    """Refuse a list with a line over the limit."""
    start = 0
    while len(text) - start > MAX_LINE:
        if (newline := text.rfind("\n", start, start + MAX_LINE + 1)) < 0:
            number = text.count("\n", 0, start) + 1
            raise long_line(f"line {number} of {source}")
        start = newline + 1


def long_line(place: str) -> UserError:
    return UserError(
        f"{place} is over the limit of {MAX_LINE:,} characters for an item of a list; shorten "
        "it, or train on running text with --data.mode stream"
    )


def label(path: Path) -> str:
    """What a message calls a file."""
    own = FROM_PYTHON.fullmatch(path.name)
    return f"the {own[1]} data" if own else str(path)


def line_of(number: int, path: Path) -> str:
    return f"{'item' if FROM_PYTHON.fullmatch(path.name) else 'line'} {number} of {label(path)}"


def passages(blocks: Iterable[str]) -> Iterator[str]:
    """The same text in short parts, cut between words, wherever its `blocks` happen to end."""
    text, start = "", 0
    for block in blocks:
        text, start = text[start:] + block, 0
        while len(text) - start > 2 * PASSAGE:
            found = (seam.search(text, start + PASSAGE, start + 2 * PASSAGE) for seam in SEAMS)
            end = next((match.start() for match in found if match), start + PASSAGE)
            yield text[start:end]
            start = end
    if text:
        yield text[start:]


def decoded(path: Path, encoding: str, read: Callable[[TextIO], str]) -> Iterator[str]:
    """A file's text as it is, in the parts that `read` takes."""
    try:
        raw = gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # noqa: SIM115
        with io.TextIOWrapper(raw, encoding, newline="") as file:
            while block := read(file):
                if END in block:
                    raise not_text(str(path), encoding, "it holds NUL bytes")
                yield block
    except UnicodeError as error:
        raise not_text(str(path), encoding, getattr(error, "reason", str(error))) from None
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"cannot read {path}: {reason}; check the path and the file") from None


def check_size(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise UserError(f"{name} is over 1 GiB; tokenize it first with jaxgpt prepare")


def read_text(source: str, encoding: str) -> str:
    """The whole text of one file or URL, as it is."""
    path = download(source) if is_url(source) else Path(source)
    check_encoding(encoding)
    check_size(path.stat().st_size if path.is_file() else 0, source)
    text = "".join(decoded(path, encoding, lambda file: file.read()))
    if not text.removeprefix("\ufeff").strip():
        raise UserError(f"{source} is empty; give a file with some text in it")
    return text


def check_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise UserError(f"data.encoding {encoding!r} is not a text encoding; try utf-8") from None


def not_text(source: str, encoding: str, evidence: str) -> UserError:
    return UserError(
        f"{source} is binary or not {encoding} text ({evidence}); if it is text, name its "
        "encoding with --data.encoding, such as cp1252 or utf-16"
    )
