"""Data from Python, written as files so that the one reader reads it and a run can keep it."""

import contextlib
import hashlib
import io
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from jaxgpt.data.corpus import SPLITS
from jaxgpt.errors import UserError, unknown

Items = Iterable[str] | Iterable[tuple[str, str]] | Iterable[int]
PythonData = Items | Mapping[str, Items]

KEYS = {"train": "data.path", "valid": "data.valid", "test": "data.test"}
COMMON = {"data.format": "auto", "data.encoding": "utf-8", "data.field": ""}
SETTINGS = {
    "strings": {"data.answer_field": ""},
    "pairs": {"data.answer_field": "answer", "data.answer_after": "", "data.mode": "lines"},
    "ids": {
        "data.answer_field": "",
        "data.answer_after": "",
        "data.mode": "stream",
        "data.split": "end",
    },
}
SHAPES = "a list of strings, a list of (prompt, answer) pairs, or one row of whole-number ids"


def serialized(items: object, name: str) -> tuple[str, bytes]:
    """Which of `SETTINGS` it needs, and the content of its file."""
    if isinstance(items, str | bytes | Mapping | set) or not isinstance(items, Iterable):
        raise UserError(f"the {name} data is a {type(items).__name__}; give {SHAPES}")
    array = np.asarray(items) if hasattr(items, "__array__") else None
    if array is None or array.dtype.kind not in "iu":
        values = list(items) if array is None else array.tolist()
        if not values:
            raise UserError(f"the {name} data is empty; give {SHAPES}")
        if not all(isinstance(value, int | np.integer) for value in values):
            return as_json_lines(values, name)
        array = np.array(values)
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise UserError(f"the {name} data has {array.dtype} of shape {array.shape}; give {SHAPES}")
    np.save(buffer := io.BytesIO(), array)
    return "ids", buffer.getvalue()


def as_json_lines(values: list[object], name: str) -> tuple[str, bytes]:
    kind, lines = "strings" if isinstance(values[0], str) else "pairs", []
    for number, value in enumerate(values, 1):
        record: object = value if kind == "strings" and isinstance(value, str) else None
        if kind == "pairs" and isinstance(value, tuple | list) and len(value) == 2:
            prompt, answer = (int(x) if isinstance(x, np.integer) else x for x in value)
            if isinstance(prompt, str) and isinstance(answer, str | int):
                record = {"prompt": prompt, "answer": answer}
        if record is None:
            raise UserError(f"item {number} of the {name} data is {value!r:.60}; give {SHAPES}")
        lines.append(json.dumps(record) + "\n")
    return kind, "".join(lines).encode()


@contextlib.contextmanager
def as_files(data: PythonData | None) -> Iterator[dict[str, str]]:
    """The settings that read `data` from temporary files, which are named by their content."""
    if data is None:
        yield {}
        return
    parts = data if isinstance(data, Mapping) else {"train": data}
    for name in parts.keys() - set(SPLITS):
        raise unknown("split", str(name), SPLITS)
    if "train" not in parts:
        raise UserError("the data has no 'train'; give it beside 'valid' and 'test'")
    with tempfile.TemporaryDirectory() as folder:
        paths, kinds = {}, {}
        for name, items in parts.items():
            kinds[name], content = serialized(items, name)
            suffix = "npy" if kinds[name] == "ids" else "jsonl"
            path = Path(folder, f"{name}-{hashlib.sha256(content).hexdigest()[:16]}.py.{suffix}")
            path.write_bytes(content)
            paths[KEYS[name]] = str(path.resolve())
        if len(set(kinds.values())) > 1:
            found = ", ".join(f"{name} has {kind}" for name, kind in kinds.items())
            raise UserError(f"the splits must be of one kind, but {found}")
        yield COMMON | SETTINGS[kinds["train"]] | paths
