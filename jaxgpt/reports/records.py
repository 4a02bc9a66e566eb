"""What a run directory says about its training, read without JAX."""

from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from jaxgpt.config import flatten
from jaxgpt.engine.progress import Progress
from jaxgpt.reports.costs import Cost
from jaxgpt.runs.directory import RunDirectory
from jaxgpt.runs.history import MetricsFile
from jaxgpt.studies.curves import Curves, block_means, is_validation
from jaxgpt.studies.results import Values

CONFIG = "config.toml"


class Record(NamedTuple):
    path: Path
    settings: Values
    data_hash: str | None
    steps: int
    """As far as its metrics go, which may be past its last checkpoint."""
    curves: Curves
    progress: Progress
    status: str
    step_flops: float | None

    @property
    def cost(self) -> Cost:
        """As of its last checkpoint, if it has one."""
        steps, counts = self.progress.step or self.steps, self.curves.line("tokens")[1]
        counted = counts[np.isfinite(counts)]
        tokens = steps * counted.mean() if len(counted) else self.progress.tokens
        flops = self.step_flops and steps * self.step_flops
        return Cost(steps, tokens, flops, self.progress.seconds, self.settings["train.batch"])


def read_progress(run: Path) -> Progress:
    for path in sorted(run.glob("checkpoints/[0-9]*/progress.json"), reverse=True):
        try:
            return msgspec.json.decode(path.read_bytes(), type=tuple[Progress])[0]
        except (OSError, msgspec.MsgspecError):
            continue  # Damaged, or just replaced by a trainer.
    return Progress()


def as_curves(steps: NDArray, metrics: dict[str, NDArray], points: int) -> Curves:
    evaluated = np.zeros(len(steps), bool)
    for name in filter(is_validation, metrics):
        evaluated |= ~np.isnan(metrics[name])
    means = {
        name: block_means(values[evaluated] if is_validation(name) else values, points)
        for name, values in metrics.items()
    }
    return Curves(block_means(steps, points), block_means(steps[evaluated], points), means)


def read_run(path: Path, points: int) -> Record:
    """Curves longer than `points` become block means."""
    directory = RunDirectory(path)
    config, manifest = directory.config(), directory.manifest()
    metrics, progress = MetricsFile(path).columns(), read_progress(path)
    last = int((steps := metrics.pop("step")).max(initial=0))
    return Record(
        path,
        {key: value for key, value in flatten(config).items() if not key.startswith("sample.")},
        manifest.get("data_hash"),
        last,
        as_curves(steps, metrics, points),
        progress,
        progress.status(config.train.steps),
        manifest.get("step_flops"),
    )
