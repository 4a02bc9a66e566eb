"""How far a run has come, and what its losses say about it. Nothing here imports JAX."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

Curves = Mapping[str, NDArray]
"""Metrics by name, with a last axis of steps."""

MAX_WINDOW = 100
FIRST_STEPS = 3


def with_token_counts(curves: Curves) -> Curves:
    """Format 1 did not record each step's tokens. Such steps count as average ones."""
    known = np.isfinite(tokens := curves["tokens"])
    return {**curves, "tokens": np.where(known, tokens, tokens[known].mean() if known.any() else 1)}


def rank(scores: Mapping[str, float], metric: str) -> tuple[float, float]:
    """Lower is better. The loss breaks ties."""
    return 0 if metric == "loss" else -scores.get(metric, 0), scores["loss"]


def reaches(scores: Mapping[str, float], metric: str, target: float) -> bool:
    return target > 0 and (
        scores[metric] <= target if metric == "loss" else scores[metric] >= target
    )


class Stretch(NamedTuple):
    """What the steps after `first` gave."""

    first: int
    metrics: Curves
    """[members, steps]."""
    evaluation: dict[str, NDArray]
    """[members], after the last of these steps; empty unless one was scheduled there."""

    @property
    def last(self) -> int:
        return self.first + self.metrics["loss"].shape[1]


class Fingerprint(msgspec.Struct, frozen=True):
    """What a run's code computed when the run began. See `replay.py`."""

    code: str
    parts: dict[str, str]
    rehearsal: list[float | None]


class Signature(msgspec.Struct, frozen=True):
    """The kept model's loss on a fixed row of random tokens, from position `first` to `length`."""

    length: int
    loss: float
    first: int = 0


class Progress(msgspec.Struct):
    step: int = 0
    diverged_at: int | None = None
    train_loss: float | None = None
    """The mean over the tokens of the last tenth of the steps, and of 100 steps at most."""
    valid_loss: float | None = None
    """Of the kept model; None if that has not been measured."""
    best_step: int | None = None
    """The step of the kept model, when that is the best on validation and not simply the last."""
    tokens: int = 0
    seconds: float = 0.0
    """Spent on steps, without compiling, evaluating and saving; a member's share in a cohort."""
    tokens_per_second: float | None = None
    """Since the last resume, after a few first steps in which XLA sets its kernels up."""
    utilisation: float | None = None
    """That speed as a share of the devices' peak, where the peak is known."""
    first_loss: float | None = None
    fingerprint: Fingerprint | None = None
    signature: Signature | None = None
    scores: dict[str, float] = {}
    """The kept model's `accuracy` and `exact_match` on validation, where they are measured."""
    target_step: int | None = None
    """The evaluation at which the run reached `train.target`, and so ended."""

    @property
    def running(self) -> bool:
        return self.diverged_at is None and self.target_step is None

    def rank(self, metric: str) -> tuple[float, float]:
        loss = math.inf if self.valid_loss is None else self.valid_loss
        return rank(self.scores | {"loss": loss}, metric)

    def set_scores(self, scores: Mapping[str, float]) -> None:
        """The kept model's `loss` and other scores on validation; none if it is unscored."""
        self.valid_loss = scores.get("loss")
        self.scores = {name: value for name, value in scores.items() if name != "loss"}

    def status(self, steps: int) -> str:
        """`ok`, `stopped` before the last of `steps`, or `diverged`."""
        if self.diverged_at is not None:
            return "diverged"
        return "stopped" if self.step < steps and self.running else "ok"

    def fill_from_format_1(
        self, first: NDArray, losses: NDArray, tokens: NDArray, steps: int
    ) -> None:
        """Format 1 knew neither a mean loss nor a finite divergence, but its curves show both."""
        if self.fingerprint is None and self.diverged_at is None and len(first):
            self.first_loss = float(first[0])
            self.summarise(losses, tokens, steps)

    def summarise(self, losses: NDArray, tokens: NDArray, steps: int) -> None:
        """Take in the latest steps' losses, which end at `step`, and their counts of tokens."""
        window = slice(-min(math.ceil(self.step / 10), MAX_WINDOW), None)
        losses, tokens = losses[window].astype(float), tokens[window].astype(float)
        if not len(losses) or not tokens.sum():
            return
        self.train_loss = float(losses @ tokens / tokens.sum())
        # Only the end counts, and only a lasting rise: a run may come back from a spike.
        first, finished = self.first_loss, self.step == steps
        if finished and first is not None and np.median(losses) > first + max(1.5, abs(first) / 2):
            self.diverged_at = self.step
