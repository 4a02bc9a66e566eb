"""One cohort: training it, and the files that it leaves."""

import shutil
from collections.abc import Callable
from pathlib import Path

import jax
import msgspec
import numpy as np
from numpy.typing import NDArray

from jaxgpt.config import Config
from jaxgpt.data.dataset import Dataset
from jaxgpt.engine import replay
from jaxgpt.engine.evaluation import Evaluator
from jaxgpt.engine.leaks import check_for_leaks
from jaxgpt.engine.members import stacked
from jaxgpt.engine.progress import (
    FIRST_STEPS,
    MAX_WINDOW,
    Curves,
    Progress,
    Stretch,
    with_token_counts,
)
from jaxgpt.engine.trainer import Trainer
from jaxgpt.model.init import gpt_shapes
from jaxgpt.model.specs import Params
from jaxgpt.runs.directory import VOCABULARY, damage_named
from jaxgpt.runs.driver import Driver, Stale, verify
from jaxgpt.runs.finetune import FineTuning
from jaxgpt.storage.arrays import NUMPY, read_arrays, write_arrays
from jaxgpt.storage.checkpoints import Checkpoints, Mismatch, map_named, named
from jaxgpt.storage.files import read_json, write_json, write_whole
from jaxgpt.storage.migrations import checkpointed_curves
from jaxgpt.studies.plan import Cohort


class CurvesFile:
    """A cohort's history: [members, steps] for each metric, NaN where a member took no step."""

    def __init__(self, folder: Path, size: int, steps: int, valid_steps: NDArray) -> None:
        self.path, self.size = folder / "curves.npz", size
        self.curves = read_arrays(self.path) if self.path.exists() else checkpointed_curves(folder)
        self.curves |= {"steps": np.arange(1, steps + 1), "valid_steps": valid_steps}
        for name, axis in {"loss": "steps", "tokens": "steps", "valid_loss": "valid_steps"}.items():
            self.curve(name, axis)

    def curve(self, name: str, axis: str) -> NDArray:
        if name not in self.curves:
            self.curves[name] = np.full((self.size, len(self.curves[axis])), np.nan, np.float32)
        return self.curves[name]

    def ends(self, step: int) -> tuple[Curves, Curves]:
        def part(steps: slice) -> Curves:
            return with_token_counts(
                {name: self.curves[name][:, steps] for name in ("loss", "tokens")}
            )

        return part(slice(min(step, FIRST_STEPS))), part(slice(max(step - MAX_WINDOW, 0), step))

    def rewind(self, step: int) -> None:
        """Later steps are written over."""

    def append(self, stretch: Stretch, progress: list[Progress]) -> None:
        reached = np.array([[member.step] for member in progress])
        taken = np.arange(stretch.first, stretch.last)[None] < reached
        for name, values in stretch.metrics.items():
            own = np.where(taken, values, np.nan)
            self.curve(name, "steps")[:, stretch.first : stretch.last] = own
        index = np.searchsorted(self.curves["valid_steps"], stretch.last)
        for name, values in stretch.evaluation.items():
            self.curve(name, "valid_steps")[:, index] = np.where(taken[:, -1], values, np.nan)

    def flush(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_arrays(self.path, self.curves)


class CohortFolder:
    """`progress.json` is written last, and marks the cohort as finished.

    `resolved` is a config of the cohort's structure, with its plugins pinned.
    """

    def __init__(
        self,
        study: Path,
        cohort: Cohort,
        dataset: Dataset,
        resolved: Config,
        start: FineTuning | None = None,
    ) -> None:
        self.cohort, self.dataset, self.resolved, self.start = cohort, dataset, resolved, start
        self.study, self.path = study, cohort.folder(study)
        self.checkpoints = Checkpoints(self.path / "checkpoints", NUMPY)

    @property
    def finished(self) -> bool:
        return self.cohort.is_finished(self.study)

    def progress(self) -> list[Progress]:
        with damage_named(file := self.path / "progress.json"):
            progress = msgspec.convert(read_json(file), list[Progress])
        if progress[0].fingerprint is None:
            steps = self.resolved.train.steps
            first, last = CurvesFile(self.path, len(progress), steps, np.empty(0)).ends(steps)
            for i, member in enumerate(progress):
                member.fill_from_format_1(
                    first["loss"][i], last["loss"][i], last["tokens"][i], steps
                )
        return progress

    def weights(self) -> Params:
        """The kept models, with a leading axis of members."""
        stored, shapes = read_arrays(self.path / "weights.npz"), gpt_shapes(self.resolved.model)
        if {k: x.shape[1:] for k, x in stored.items()} != {
            k: x.shape for k, x in named(shapes).items()
        }:
            raise Mismatch(f"{self.path} holds other parameters than the code now makes")
        return map_named(lambda name, _: stored[name], shapes)

    def test_scores(self) -> list[dict[str, float]]:
        """Only a confirmation looks at the test split."""
        configs, count = self.cohort.configs(self.resolved), len(self.cohort.members)
        # Laid out as for validation, so that its compiled program serves.
        accuracy = bool(configs[0].scores) or self.cohort.size == 1
        evaluator = Evaluator(self.dataset.test, self.resolved.model, accuracy=accuracy)
        scores = evaluator(self.filled_weights(), stacked(configs[0], configs).model)
        names = ("loss", *configs[0].scores)
        return [{name: float(np.ravel(scores[name])[i]) for name in names} for i in range(count)]

    def filled_weights(self) -> Params:
        """As the trainer holds them: filled up to the cohort's size, or a lone run's own."""
        size, count = self.cohort.size, len(self.cohort.members)
        members = np.minimum(np.arange(size), count - 1) if size > 1 else 0
        return jax.device_put(jax.tree.map(lambda x: x[members], self.weights()))

    def driver(self, rehearsals: replay.Rehearsals) -> Driver:
        trainer = Trainer(
            self.cohort.configs(self.resolved), self.dataset, length=self.cohort.length
        )
        steps, valid_steps = trainer.config.train.steps, trainer.scheduled_evaluations()
        history = CurvesFile(self.path, self.cohort.size, steps, valid_steps)
        return Driver(trainer, self.checkpoints, history, rehearsals)

    def is_current(self, code: str) -> bool:
        """Whether it has no work yet, or only work of this very code."""
        checkpoints = self.checkpoints.names()
        if not self.finished and not checkpoints:
            return True
        try:
            file = (self.path if self.finished else checkpoints[0]) / "progress.json"
            [first, *_] = msgspec.json.decode(file.read_bytes(), type=list[Progress])
        except (OSError, msgspec.MsgspecError):
            return False
        return replay.is_current(first.fingerprint, self.resolved, code)

    def replays(self, rehearsals: replay.Rehearsals, write: bool) -> bool:
        """Whether today's code computes the same as the other code that did its work."""
        driver = self.driver(rehearsals)
        trainer, steps = driver.trainer, self.resolved.train.steps
        try:
            if not self.finished:
                driver.start(until=0)
                return True
            kept, progress = self.filled_weights(), self.progress()
            verify(trainer, progress, kept, driver.history.ends(steps)[0]["loss"], rehearsals)
        except (Stale, Mismatch):
            return False
        if write:  # So that the next command need not replay it.
            for member, new in zip(
                progress, replay.fingerprints(trainer, rehearsals), strict=False
            ):
                member.fingerprint = member.fingerprint or new
            write_whole(self.path / "progress.json", msgspec.json.encode(progress))
        return True

    def train(
        self, signals: list[int], advance: Callable[[int], object], rehearsals: replay.Rehearsals
    ) -> None:
        """Train to the end, or until there are `signals`. `advance` is told of steps taken."""
        driver, count = self.driver(rehearsals), len(self.cohort.members)
        trainer, steps = driver.trainer, self.resolved.train.steps
        check_for_leaks(trainer)
        driver.start(steps, self.start.params(self.resolved) if self.start else None)
        advance(count * trainer.step)

        def observe(stretch: Stretch) -> None:
            advance(count * (stretch.last - stretch.first))

        driver.run(steps, signals, observe)
        if trainer.alive and trainer.step < steps:
            driver.save()
            return
        driver.history.flush()
        kept = jax.device_get(trainer.kept)
        weights = jax.tree.map(lambda x: x[:count] if trainer.cohort else x[None], kept)
        write_arrays(self.path / "weights.npz", named(weights))
        if self.start:  # So that `extract` does not need the starting run.
            write_json(self.path / VOCABULARY, self.start.tokenizer.describe())
        write_whole(self.path / "progress.json", msgspec.json.encode(trainer.progress[:count]))
        shutil.rmtree(self.checkpoints.folder, ignore_errors=True)
