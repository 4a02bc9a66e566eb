"""A trained model, loaded from its directory."""

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from jaxgpt.config import Config, Model, Option, anchor_paths, override
from jaxgpt.data.corpus import SPLITS
from jaxgpt.data.dataset import Split, fingerprints
from jaxgpt.data.files import load_split
from jaxgpt.data.load import load_dataset
from jaxgpt.data.tokenizers import Tokenizer
from jaxgpt.engine.progress import Progress
from jaxgpt.engine.replay import SCORING, agree, culprit, plugins, predicts_alike
from jaxgpt.errors import UserError, require, unknown
from jaxgpt.model.init import count_parameters, gpt_shapes
from jaxgpt.model.specs import Params
from jaxgpt.parts import model_parts, pinned
from jaxgpt.runs.answers import Example, answer, examples, task_answer_length
from jaxgpt.runs.directory import RunDirectory
from jaxgpt.runs.history import MetricsFile
from jaxgpt.runs.scoring import Evaluation, score, task_split, with_room
from jaxgpt.sampling.text import Continuation, sample_text
from jaxgpt.storage.checkpoints import Checkpoints

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, eq=False)
class Run:
    """`params` are those of the kept model: the last, or the best on validation."""

    path: Path
    config: Config = field(repr=False)
    tokenizer: Tokenizer = field(repr=False)
    params: Params = field(repr=False)
    progress: Progress = field(repr=False)
    pinned: Model = field(repr=False)
    """`config.model` with the plugins that it was opened with, whatever is registered later."""
    valid: Split | None = field(default=None, repr=False)
    """The validation split, if it is at hand and has answers."""

    @property
    def model(self) -> Model:
        """What to give `gpt_apply`, with `params`."""
        model = pinned(self.pinned, again=True)
        if model != self.pinned:
            check_meaning(self, model)
        return model

    @property
    def status(self) -> str:
        """`ok`, `stopped` before the last step, or `diverged`."""
        return self.progress.status(self.config.train.steps)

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
    def valid_accuracy(self) -> float | None:
        return self.progress.scores.get("accuracy")

    @property
    def valid_exact_match(self) -> float | None:
        return self.progress.scores.get("exact_match")

    @property
    def target_step(self) -> int | None:
        """The step at which the run reached `train.target`, and ended."""
        return self.progress.target_step

    @property
    def measured(self) -> dict[str, float | None]:
        """Those three by name, as far as this run measures them."""
        names = [f"valid_{name}" for name in self.config.scores]
        names += ["target_step"] * bool(self.config.train.target)
        return {name: getattr(self, name) for name in names}

    @property
    def parameters(self) -> int:
        return count_parameters(self.pinned)

    @property
    def tokens_per_second(self) -> float | None:
        return self.progress.tokens_per_second

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """A dict for each step: `step`, `loss`, `lr`, `tokens` and all that was logged."""
        return MetricsFile(self.path).read()

    def curves(self) -> dict[str, NDArray]:
        """`metrics` as an array for each name, with NaN at the steps that have no value."""
        return MetricsFile(self.path).columns()

    def frame(self) -> "pandas.DataFrame":
        """`metrics` with a row for each step."""
        return require("pandas", "notebook").DataFrame(self.curves())

    def _repr_html_(self) -> str:
        """What Jupyter shows."""
        from jaxgpt.reports.run_display import display_run

        return display_run(self)

    @functools.cached_property
    def known(self) -> NDArray | None:
        return RunDirectory(self.path).known()

    def sample(
        self,
        *,
        prompts: Sequence[str] | None = None,
        seed: int | None = None,
        uniforms: ArrayLike | None = None,
        **settings: Any,
    ) -> list[Continuation]:
        """Generate text. `settings` are keys of the `sample` section, such as `prompt`.

        Each of `prompts` gets one sample, or `count`. Given no prompt, a model of answers
        answers `count` held-out prompts.
        """
        config = override(
            self.config, sample=settings, seed=self.config.seed if seed is None else seed
        )
        config, sample = replace(config, model=self.model), config.sample
        answers = config.data.has_answers
        if prompts is not None:
            if isinstance(prompts, str) or "prompt" in settings:
                raise UserError("give either one prompt, or prompts as a list")
            prompts = list(prompts)
            if not all(isinstance(prompt, str) for prompt in prompts):
                raise UserError("each of the prompts must be text")
            if config.data.task and not all(prompts):
                raise UserError("a task's prompt cannot be empty; leave that one out")
        elif answers and not sample.prompt:
            asked = self.held_out(sample.count)
            return [*answer(self.params, self.tokenizer, config, asked, uniforms)]
        if "count" not in settings and (prompts is not None or answers):
            sample = replace(sample, count=1)
        if "length" not in settings and config.data.task:
            sample = replace(sample, length=task_answer_length(self.config))
        samples = sample_text(
            self.params,
            self.tokenizer,
            replace(config, sample=sample),
            seed=config.seed,
            uniforms=uniforms,
            prompts=prompts,
        )
        if self.known is not None and not answers:
            prints = fingerprints([one.prompt + one.text for one in samples])
            nearest = self.known.take(np.searchsorted(self.known, prints), mode="clip")
            for one, new in zip(samples, (nearest != prints).tolist(), strict=True):
                one.new = new
        return samples

    def held_out(self, count: int) -> list[Example]:
        """The first validation examples; with none, those of training."""
        try:
            split = self.valid or self.own_split("valid")
            split = split if split.targets else self.own_split("train")
        except UserError as error:
            cause = str(error).partition(";")[0]
            raise UserError(f"{cause}; give a prompt for the model to answer") from None
        return list(itertools.islice(examples(split), count))

    def evaluate(
        self,
        file: str | Path | None = None,
        *,
        split: str = "valid",
        encoding: str | None = None,
        options: Mapping[str, Option] | None = None,
        wrong: int = 0,
    ) -> Evaluation:
        """The loss and accuracy over `file`, or else over a split of the run's own data.

        `options` change those of the run's task. Up to `wrong` wrong answers are listed.
        """
        model = self.model
        if options and file is not None:
            raise UserError("options change a task's examples; leave out them or the file")
        if options:
            part = task_split(self.config, self.tokenizer, split, options)
            model = with_room(model, part)
        elif file is None:
            part = self.own_split(split)
        else:
            source = anchor_paths({"data.path": file}, Path.cwd())["data.path"]
            data = replace(self.config.data, encoding=encoding or self.config.data.encoding)
            part = load_split(data, self.tokenizer, source)
        return score(self.params, self.tokenizer, replace(self.config, model=model), part, wrong)

    def own_split(self, name: str) -> Split:
        if name not in SPLITS:
            raise unknown("split", name, SPLITS)
        data_hash = RunDirectory(self.path).manifest()["data_hash"]
        if data_hash is None:
            raise UserError(f"{self.path} has no data of its own; name a file to evaluate on")
        dataset = load_dataset(self.config, self.tokenizer, any_lines=True)
        if dataset.digest != data_hash:
            raise UserError(
                f"{self.config.data.name} or a held-out file has changed since this run was "
                "trained, so its splits are gone; restore it, or name a file to evaluate on"
            )
        return getattr(dataset, name)


def load(path: str | Path, step: int | None = None) -> Run:
    """Open a run directory. It may be training meanwhile; nothing in it is ever executed.

    `step` opens the weights that `train.keep_every` kept there.
    """
    directory = RunDirectory(Path(path))
    manifest, config = directory.manifest(), directory.config()
    model = pinned(config.model)

    def kept(progress: list[Progress]) -> dict[str, Params]:
        return {"params" if progress[0].best_step is None else "best": gpt_shapes(model)}

    folder = directory.checkpoints if step is None else directory.weights(step)
    found = Checkpoints(folder).load(kept)
    if found is None and step is not None:
        steps = directory.kept_steps()
        remedy = f"it has {str(steps)[1:-1]:.200}" if steps else "train with train.keep_every"
        raise UserError(f"{path} kept no weights at step {step}; {remedy}")
    if found is None:
        raise UserError(f"{path} has no checkpoint yet; let it train for longer")
    arrays, [progress] = found
    [params] = jax.device_put(arrays).values()
    if progress.fingerprint is None:
        MetricsFile(directory.path).summarise(progress, config.train.steps)
    run = Run(directory.path, config, directory.tokenizer(), params, progress, model)
    check_meaning(run, model)
    if progress.fingerprint is None and manifest.get("plugin_hash"):
        check_by_validation(run)
    return run


def changed(run: Run, model: Model) -> UserError:
    cause = culprit(run.progress.fingerprint, model_parts(model))
    return UserError(
        f"{cause} since {run.path} was trained, so its weights would give false results; undo "
        "that, or train anew"
    )


def check_meaning(run: Run, model: Model) -> None:
    if not predicts_alike(run.params, model, run.progress):
        raise changed(run, model)


def check_by_validation(run: Run) -> None:
    """Format 1 stored no signature, but its validation loss serves while the data is there."""
    loss = None
    if run.valid_loss and run.status != "diverged" and plugins(model_parts(run.pinned)):
        with contextlib.suppress(UserError):
            loss = run.evaluate().loss
    if loss is not None and not agree(loss, run.valid_loss or 0, SCORING["float32"]):
        raise changed(run, run.pinned)
