"""What a run logged, as arrays. Nothing here imports JAX."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Line = tuple[NDArray, NDArray]


class Curves(Struct, frozen=True):
    """All that one run logged. NaN after a divergence; long curves are block means."""

    steps: NDArray
    valid_steps: NDArray
    metrics: dict[str, NDArray]
    """By name. Those named `valid_...` are at `valid_steps`, and the others at `steps`."""

    @property
    def loss(self) -> NDArray:
        return self.metrics["loss"]

    @property
    def valid_loss(self) -> NDArray:
        return self.metrics["valid_loss"]

    def line(self, name: str) -> Line:
        """The steps and values of a metric; both empty if this run did not log it."""
        if name not in self.metrics:
            return np.empty(0), np.empty(0)
        return self.valid_steps if is_validation(name) else self.steps, self.metrics[name]


def is_validation(metric: str) -> bool:
    return metric.startswith("valid_")


def member_curves(
    cohort: dict[str, NDArray], member: int, target_step: int | None, points: int
) -> Curves:
    """They end where the run reached its target, however long its cohort went on."""
    end = target_step or len(cohort["steps"])
    evaluated = cohort["valid_steps"] <= end

    def part(name: str, values: NDArray) -> NDArray:
        own = values[member] if values.ndim > 1 else values
        return own[evaluated] if is_validation(name) else block_means(own[:end], points)

    own = {name: part(name, values) for name, values in cohort.items()}
    return Curves(own.pop("steps"), own.pop("valid_steps"), own)


def block_means(values: NDArray, blocks: int) -> NDArray:
    """The last axis, averaged over at most so many `blocks`, whose sizes differ by one at most.

    Only finite values count, so that a metric which is undefined on some steps keeps its curve.
    """
    length = values.shape[-1]
    if length <= blocks:
        return values
    starts, finite = np.arange(blocks) * length // blocks, np.isfinite(values)
    sums = np.add.reduceat(np.where(finite, values, 0), starts, axis=-1, dtype=float)
    with np.errstate(invalid="ignore"):
        return sums / np.add.reduceat(finite, starts, axis=-1, dtype=int)
