"""A run's `metrics.jsonl`: a line for each step. Nothing here imports JAX."""

import collections
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from jaxgpt.engine.progress import (
    FIRST_STEPS,
    MAX_WINDOW,
    Curves,
    Progress,
    Stretch,
    with_token_counts,
)
from jaxgpt.errors import UserError
from jaxgpt.runs.directory import damage_named
from jaxgpt.storage.files import sync

CHUNK_BYTES = 2**22


class MetricsFile:
    """With several processes, only the one that `writes` changes it."""

    def __init__(self, run: Path, writes: bool = True) -> None:
        self.path, self.writes = run / "metrics.jsonl", writes

    def read(self) -> list[dict[str, Any]]:
        text = self.path.read_bytes() if self.path.exists() else b""
        with damage_named(self.path):
            return msgspec.json.Decoder().decode_lines(text[: text.rfind(b"\n") + 1])

    def columns(self) -> dict[str, NDArray]:
        """An array for each name in any line, with NaN where a line has no value."""
        try:
            chunks = list(self.chunks()) if self.path.exists() else []
        except (OSError, ValueError, msgspec.MsgspecError) as error:
            raise UserError(f"cannot read {self.path} ({error}); restore it from a copy") from None
        if not all(np.isfinite(chunk["step"]).all() for chunk in chunks):
            raise UserError(f"a line of {self.path} has no step; restore it from a copy")
        columns = {
            name: np.hstack([[], *(c.get(name, np.full_like(c["step"], np.nan)) for c in chunks)])
            for name in dict.fromkeys(itertools.chain(["step"], *chunks))
        }
        return columns | {"step": columns["step"].astype(int)}

    def chunks(self) -> Iterator[dict[str, NDArray]]:
        """A dict for every line of a long run would take too much memory at once."""
        decoder = msgspec.json.Decoder(dict[str, float | None])
        with self.path.open("rb") as file:
            while text := file.read(CHUNK_BYTES) + file.readline():
                # A run that is training, or was killed, may end in half a line.
                lines = decoder.decode_lines(text[: text.rfind(b"\n") + 1])
                names = dict.fromkeys(itertools.chain(["step"], *lines))
                yield {name: np.array([line.get(name) for line in lines], float) for name in names}
                if not text.endswith(b"\n"):
                    break

    def lines_up_to(self, step: int) -> int:
        """An imported run has no lines for the steps that it took elsewhere."""
        if not self.path.exists():
            return 0
        with self.path.open("rb") as file, damage_named(self.path):
            if not (line := file.readline()).endswith(b"}\n"):
                return 0
            return max(step + 1 - msgspec.json.decode(line)["step"], 0)

    def ends(self, step: int) -> tuple[Curves, Curves]:
        first, last, count = [], [], self.lines_up_to(step)
        if count:
            with self.path.open("rb") as file:
                first = list(itertools.islice(file, min(count, FIRST_STEPS))) * (count == step)
                file.seek(0)
                last = list(collections.deque(itertools.islice(file, count), MAX_WINDOW))

        def curves(lines: list[bytes]) -> Curves:
            rows = [msgspec.json.decode(line) for line in lines if line.endswith(b"}\n")]
            names = ("loss", "tokens")
            return with_token_counts(
                {k: np.array([[row.get(k) for row in rows]], float) for k in names}
            )

        with damage_named(self.path):
            return curves(first), curves(last)

    def summarise(self, progress: Progress, steps: int) -> None:
        first, last = self.ends(progress.step)
        progress.fill_from_format_1(first["loss"][0], last["loss"][0], last["tokens"][0], steps)

    def rewind(self, step: int) -> None:
        if self.writes:
            count = self.lines_up_to(step)
            with self.path.open("a+b") as file:
                file.seek(0)
                file.truncate(sum(map(len, itertools.islice(file, count))))

    def append(self, stretch: Stretch, progress: list[Progress]) -> None:
        """Without the steps after a divergence."""
        columns = {name: values[0].tolist() for name, values in stretch.metrics.items()}
        if "tokens" in columns:  # A study of format 1 has none, or none for its first steps.
            columns["tokens"] = [int(n) if n == n else None for n in columns["tokens"]]
        steps = range(stretch.first + 1, progress[0].step + 1)
        rows = zip(steps, *columns.values(), strict=False)
        lines = [dict(zip(("step", *columns), row, strict=True)) for row in rows]
        if lines and lines[-1]["step"] == stretch.last:
            lines[-1] |= {name: float(values[0]) for name, values in stretch.evaluation.items()}
        if self.writes:
            with self.path.open("ab") as file:
                file.write(msgspec.json.Encoder().encode_lines(lines))

    def flush(self) -> None:
        if self.writes:
            sync(self.path)
