"""A trained model, loaded from its directory."""

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxgpt.config import Config, anchor_paths, override
from jaxgpt.data.dataset import SPLITS, Split, fingerprints, load_dataset, load_split
from jaxgpt.data.tokenizers import Tokenizer
from jaxgpt.errors import UserError, unknown
from jaxgpt.model.init import count_parameters, gpt_shapes
from jaxgpt.model.specs import Params
from jaxgpt.runs.checkpoints import Checkpoints
from jaxgpt.runs.directory import RunDirectory
from jaxgpt.sampling.text import Continuation, sample_text
from jaxgpt.training.evaluation import Evaluator
from jaxgpt.training.loop import Progress
from jaxgpt.training.placement import Layout


class Evaluation(NamedTuple):
    """`loss` is in nats per token. Both figures are None when there are no tokens."""

    loss: float | None
    bits_per_byte: float | None
    tokens: int


@dataclass(frozen=True, eq=False)
class Run:
    """`params` are those of the kept model: the last, or the best on validation."""

    path: Path
    config: Config = field(repr=False)
    tokenizer: Tokenizer = field(repr=False)
    params: Params = field(repr=False)
    progress: Progress

    @property
    def status(self) -> str:
        """`ok`, `stopped` before the last step, or `diverged`."""
        if self.progress.diverged_at is not None:
            return "diverged"
        return "stopped" if self.step < self.config.train.steps else "ok"

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def train_loss(self) -> float | None:
        return self.progress.train_loss

    @property
    def valid_loss(self) -> float | None:
        return self.progress.valid_loss

    @property
    def parameters(self) -> int:
        return count_parameters(self.config.model)

    @property
    def tokens_per_second(self) -> float | None:
        return self.progress.tokens_per_second

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """A dict for each step, with `step`, `loss`, `lr` and, where measured, `valid_loss`."""
        return RunDirectory(self.path).metrics()

    @functools.cached_property
    def known(self) -> NDArray | None:
        return RunDirectory(self.path).known()

    def sample(
        self, *, seed: int | None = None, uniforms: ArrayLike | None = None, **settings: Any
    ) -> list[Continuation]:
        """Generate text. `settings` are keys of the `sample` section, such as `prompt`."""
        config = override(
            self.config, sample=settings, seed=self.config.seed if seed is None else seed
        )
        samples = sample_text(
            self.params, self.tokenizer, config, seed=config.seed, uniforms=uniforms
        )
        if self.known is not None:
            prompt = self.tokenizer.tidy(config.sample.prompt)
            prints = fingerprints([prompt + sample.text for sample in samples])
            nearest = self.known.take(np.searchsorted(self.known, prints), mode="clip")
            for sample, new in zip(samples, (nearest != prints).tolist(), strict=True):
                sample.new = new
        return samples

    def evaluate(
        self, file: str | Path | None = None, *, split: str = "valid", encoding: str | None = None
    ) -> Evaluation:
        """The loss over every token of `file`, or else of a split of the run's own data."""
        if file is None:
            part = self.own_split(split)
        else:
            source = {"data.path": file, "data.encoding": encoding or self.config.data.encoding}
            data = override(self.config, anchor_paths(source, Path.cwd())).data
            part = load_split(data, self.tokenizer)
        if not part.targets:
            return Evaluation(None, None, 0)
        layout = Layout.for_scoring(self.config.model, part)
        loss = float(Evaluator(part, self.config.model, layout)(layout.put_weights(self.params)))
        return Evaluation(loss, part.bits_per_byte(loss), part.targets)

    def own_split(self, name: str) -> Split:
        if name not in SPLITS:
            raise unknown("split", name, SPLITS)
        data_hash = RunDirectory(self.path).manifest()["data_hash"]
        if data_hash is None:
            raise UserError(
                f"{self.path} was imported and has no data of its own; name a file to evaluate on"
            )
        dataset = load_dataset(self.config.data, self.tokenizer)
        if dataset.digest != data_hash:
            raise UserError(
                f"{self.config.data.path} has changed since this run was trained, so its splits "
                "are gone; restore it, or name a file to evaluate on"
            )
        return getattr(dataset, name)


def load(path: str | Path) -> Run:
    """Open a run directory. It may be training meanwhile; nothing in it is ever executed."""
    directory = RunDirectory(Path(path))
    directory.manifest()
    config = directory.config()

    def kept(progress: list[Progress]) -> dict[str, Params]:
        return {"params" if progress[0].best_step is None else "best": gpt_shapes(config.model)}

    found = Checkpoints(directory.checkpoints).load(kept)
    if found is None:
        raise UserError(f"{path} has no checkpoint yet; let it train for longer")
    arrays, [progress] = found
    [params] = jax.device_put(arrays).values()
    return Run(directory.path, config, directory.tokenizer(), params, progress)
