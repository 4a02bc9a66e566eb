"""One cohort: training it, and the files that it leaves."""

import io
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import msgspec
import numpy as np
from numpy.typing import NDArray

from jaxgpt.data.dataset import Dataset
from jaxgpt.engine.evaluation import Evaluator
from jaxgpt.engine.trainer import Progress, Stretch, Trainer
from jaxgpt.model.init import gpt_shapes
from jaxgpt.model.specs import Params
from jaxgpt.runs.driver import train_and_save
from jaxgpt.storage.checkpoints import Checkpoints, map_named, named
from jaxgpt.storage.files import read_json, write_whole
from jaxgpt.storage.stores import NUMPY
from jaxgpt.studies.plan import Cohort
from jaxgpt.studies.results import read_arrays


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    np.savez(buffer := io.BytesIO(), **arrays)
    write_whole(path, buffer.getvalue())


class CohortFolder:
    """`progress.json` is written last, and marks the cohort as finished."""

    def __init__(self, study: Path, cohort: Cohort) -> None:
        self.cohort = cohort
        self.path = study / "cohorts" / cohort.name

    @property
    def finished(self) -> bool:
        return (self.path / "progress.json").exists()

    def progress(self) -> list[Progress]:
        return msgspec.convert(read_json(self.path / "progress.json"), list[Progress])

    def curves(self) -> dict[str, NDArray]:
        return read_arrays(self.path / "curves.npz")

    def weights(self) -> Params:
        """The kept models, with a leading axis of members."""
        stored = read_arrays(self.path / "weights.npz")
        return map_named(lambda name, _: stored[name], gpt_shapes(self.cohort.config.model))

    def test_losses(self, dataset: Dataset) -> list[float]:
        """Only a confirmation looks at the test split."""
        return Evaluator(dataset.test, self.cohort.config.model)(self.weights()).tolist()

    def train(self, dataset: Dataset, signals: list[int], advance: Callable[[int], Any]) -> None:
        """Train to the end, or until a signal is `signals`. `advance` is told of steps taken."""
        size, count = self.cohort.size, len(self.cohort.members)
        trainer = Trainer(self.cohort.configs(), dataset)
        steps = trainer.config.train.steps
        valid_steps = trainer.scheduled_evaluations()
        lengths = {"loss": steps, "lr": steps, "valid_loss": len(valid_steps)}
        curves = {name: np.full((size, n), np.nan, np.float32) for name, n in lengths.items()}

        checkpoints = Checkpoints(self.path / "checkpoints", NUMPY)
        if found := checkpoints.load(lambda at: trainer.snapshot_shapes(at) | {"curves": curves}):
            curves = jax.tree.map(np.array, found[0]["curves"])
            trainer.restore(*found)
        else:
            trainer.begin()
        advance(count * trainer.step)

        def record(stretch: Stretch) -> None:
            end = stretch.first + stretch.loss.shape[1]
            curves["loss"][:, stretch.first : end] = stretch.loss
            curves["lr"][:, stretch.first : end] = stretch.lr
            if stretch.valid_loss is not None:
                curves["valid_loss"][:, np.searchsorted(valid_steps, end)] = stretch.valid_loss
            advance(count * (end - stretch.first))

        def save() -> None:
            checkpoints.save(trainer.snapshot() | {"curves": curves}, trainer.progress)

        train_and_save(trainer, steps, record, save, signals)
        if trainer.alive and trainer.step < steps:
            save()
            return
        for index, member in enumerate(trainer.progress):
            curves["loss"][index, member.step :] = np.nan
            curves["valid_loss"][index, valid_steps > member.step] = np.nan
        kept = jax.device_get(trainer.kept)
        weights = jax.tree.map(lambda x: x[:count] if trainer.cohort else x[None], kept)
        self.path.mkdir(parents=True, exist_ok=True)
        write_arrays(self.path / "weights.npz", named(weights))
        axes = {"steps": np.arange(1, steps + 1), "valid_steps": valid_steps}
        write_arrays(self.path / "curves.npz", axes | {k: v[:count] for k, v in curves.items()})
        write_whole(self.path / "progress.json", msgspec.json.encode(trainer.progress[:count]))
        shutil.rmtree(checkpoints.folder, ignore_errors=True)
