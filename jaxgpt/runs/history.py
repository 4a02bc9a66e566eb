"""A run's `metrics.jsonl`: a line for each step. Nothing here imports JAX."""

import collections
import itertools
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from jaxgpt.engine.progress import FIRST_STEPS, MAX_WINDOW, Curves, Progress, Stretch, weighable
from jaxgpt.storage.files import sync


class MetricsFile:
    """With several processes, only the one that `writes` changes it."""

    def __init__(self, run: Path, writes: bool = True) -> None:
        self.path, self.writes = run / "metrics.jsonl", writes

    def read(self) -> list[dict[str, Any]]:
        text = self.path.read_bytes() if self.path.exists() else b""
        return msgspec.json.Decoder().decode_lines(text[: text.rfind(b"\n") + 1])

    def lines_up_to(self, step: int) -> int:
        """An imported run has no lines for the steps that it took elsewhere."""
        if not self.path.exists():
            return 0
        with self.path.open("rb") as file:
            line = file.readline()
        return max(step + 1 - msgspec.json.decode(line)["step"], 0) if line.endswith(b"}\n") else 0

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
            return weighable({k: np.array([[row.get(k) for row in rows]], float) for k in names})

        return curves(first), curves(last)

    def summarise(self, progress: Progress, steps: int) -> None:
        first, last = self.ends(progress.step)
        progress.take_in(first["loss"][0], last["loss"][0], last["tokens"][0], steps)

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
