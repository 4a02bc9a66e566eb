"""The training loop: compiled stretches, with evaluation between them."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import msgspec
import numpy as np
from numpy.typing import NDArray

from jaxgpt.accel import machine, memory
from jaxgpt.accel.placement import Layout
from jaxgpt.accel.programs import Length, Program, Tuning, length_of
from jaxgpt.config import Config
from jaxgpt.data.batches import row_width
from jaxgpt.data.dataset import Dataset
from jaxgpt.engine.budget import flops_per_token
from jaxgpt.engine.evaluation import Evaluator
from jaxgpt.engine.feed import Feed, Feeder
from jaxgpt.engine.members import choose, stacked, start
from jaxgpt.engine.progress import MAX_WINDOW, Curves, Progress, Stretch, rank, reaches
from jaxgpt.engine.stretch import run_stretch
from jaxgpt.errors import UserError
from jaxgpt.model.init import count_parameters, gpt_shapes
from jaxgpt.model.specs import Params
from jaxgpt.parts import resolved
from jaxgpt.training.recipe import Recipe
from jaxgpt.training.step import State

# Long enough to hide the host's work, short enough that Ctrl-C and the progress bar feel prompt.
STRETCH_SECONDS = 0.5
# A low guess at a machine's speed, which sizes the first stretch.
GUESSED_FLOPS = 1e10
SETTLING_STEPS = 32
# Drawing a weight takes about as long as training it on so many tokens.
DRAWING_TOKENS = 256


def check_measurable(config: Config, dataset: Dataset) -> None:
    row_width(dataset.test, config.model.context)  # It refuses examples that are too long.
    if config.train.metric == "exact_match" and not config.data.has_answers:
        raise UserError(
            "exact_match needs answers; set data.answer_after, data.answer_field or data.task"
        )
    if config.train.target and not dataset.valid.targets:
        raise UserError("train.target needs a validation split; raise data.valid")


def row_tokens(config: Config, dataset: Dataset) -> int:
    """The positions that a whole run computes, if no lines are packed together."""
    return config.train.steps * config.train.batch * row_width(dataset.train, config.model.context)


def run_length(config: Config, dataset: Dataset) -> Length:
    if config.optim.schedule in ("constant", "wsd"):  # It must round as a longer run would.
        return "long"
    return length_of(count_parameters(config.model), row_tokens(config, dataset))


class Trainer:
    """Trains one run, or a cohort of runs that differ only in their seed and their numbers."""

    def __init__(
        self,
        configs: Sequence[Config],
        dataset: Dataset,
        layout: Layout | None = None,
        length: Length = "long",
    ) -> None:
        """`length` is that of all the work that the compiled step is to do."""
        # The member with the most dropout stands for all, since it needs the most.
        self.config = config = resolved(max(configs, key=lambda member: member.model.dropout))
        self.data = config.data, dataset.digest
        self.layout = layout = layout or Layout()
        self.seeds = [member.seed for member in configs]
        self.cohort = len(configs) > 1
        self.recipe = stacked(config, configs)
        self.model = config.model
        self.parameters = count_parameters(self.model)
        # First a lower bound, because laying out an absurd batch would itself exhaust memory.
        width, devices = row_width(dataset.train, config.model.context), layout.devices
        memory.check_fits(memory.needed_bytes(config, 1, width, devices))
        self.feeder = feeder = Feeder(config, dataset, len(configs), devices, length)
        self.flops_per_token = flops_per_token(self.model, feeder.width)
        self.tuning = layout.tuning(self.model, self.parameters, feeder.rows * width, self.cohort)
        self.tuning = self.tuning.for_dtype(config.train.dtype).for_length(length)
        # A single run counts right tokens anyway, so that `eval` finds its program compiled.
        accuracy = bool(config.scores) or not self.cohort
        dtype = "float32" if machine.platform() == "cpu" else config.train.dtype
        once = not (self.cohort or config.train.eval_every or config.train.target)
        self.validate = Evaluator(
            dataset.valid, self.model, layout, accuracy=accuracy, dtype=dtype, once=once
        )
        check_measurable(config, dataset)
        self.keeps_best = config.train.keep == "best" and dataset.valid.targets > 0
        every = config.train.eval_interval
        self.eval_every = max(5, round(feeder.batcher.epoch_steps)) if every == "epoch" else every
        self.progress = [Progress() for _ in configs]
        self.recent = {name: np.empty((len(configs), 0)) for name in ("loss", "tokens")}
        self.state: State
        self.best: Params | None = None
        self.check_memory()

    def check_memory(self) -> None:
        """By a cheap bound, and if that comes near the limit, by asking the compiled step."""
        layout, feeder = self.layout, self.feeder
        rows, copies = feeder.rows // layout.devices, layout.sharing_memory * len(self.seeds)
        needed = copies * memory.needed_bytes(self.config, rows, feeder.width, layout.devices)
        memory.check_fits(needed)
        if memory.may_not_fit(needed):
            memory.check_fits(self.step_bytes())

    def step_bytes(self) -> int:
        step = memory.program_bytes(self.lowered().compile())
        best = 4 * len(self.seeds) * self.parameters * self.keeps_best
        best //= self.layout.devices if self.layout.sharded else 1
        return self.layout.sharing_memory * (step + best)

    def lowered(self) -> jax.stages.Lowered:
        state, feed = self.layout.placed(self.shapes()), self.feed(self.seeds, 0, 1)
        return self.program.lower(state, feed, layout=self.layout)

    @property
    def program(self) -> Program:
        return Program(run_stretch, self.tuning, donated=(0,))

    def advance(self, state: State, feed: Feed) -> tuple[State, Curves]:
        return self.program(state, feed, layout=self.layout)

    def fresh(self, recipe: Recipe, params: Params | None = None) -> State:
        params = jax.device_get(params) if self.layout.mesh else params
        tuning = Tuning().for_length(length_of(self.parameters, len(self.seeds) * DRAWING_TOKENS))
        return Program(start, tuning)(recipe, params, layout=self.layout)

    def begin(self, params: Params | None = None) -> None:
        """Start at step 0, from fresh parameters unless some are given."""
        self.state = self.fresh(self.recipe, params)

    def shapes(self) -> State:
        shapes = gpt_shapes(self.model)
        return jax.eval_shape(lambda *args: start(*args, layout=Layout()), self.recipe, shapes)

    def snapshot(self) -> dict[str, Any]:
        """With `progress`, all that `restore` needs, on any layout."""
        arrays = {"params": self.state.params, "optimizer": self.state.optimizer}
        return arrays if self.best is None else arrays | {"best": self.best}

    def snapshot_shapes(self, progress: list[Progress]) -> dict[str, Any]:
        state = self.shapes()
        shapes = {"params": state.params, "optimizer": state.optimizer}
        has_best = any(member.best_step is not None for member in progress)
        return shapes | {"best": state.params} if has_best else shapes

    def restore(self, arrays: dict[str, Any], progress: list[Progress], recent: Curves) -> None:
        """`recent` has the `loss` and `tokens` of the last MAX_WINDOW steps, or of more."""
        self.progress, self.recent = progress, {name: recent[name] for name in self.recent}
        step = np.array([member.step for member in progress], np.int32).reshape(
            self.recipe.seed.shape
        )
        state = State(arrays["params"], arrays["optimizer"], step, self.ended(), self.recipe)  # type: ignore[arg-type]
        self.state, self.best = self.layout.put_weights((state, arrays.get("best")))
        self.summarise(self.step)

    def ended(self) -> NDArray:
        """The members whose weights must stay as they are."""
        return np.reshape([not member.running for member in self.progress], self.recipe.seed.shape)

    def scheduled_evaluations(self) -> NDArray:
        steps, every = self.config.train.steps, self.eval_every
        return np.array([*range(every, steps, every), steps] if self.validate.targets else [], int)

    @property
    def step(self) -> int:
        return max(member.step for member in self.progress)

    @property
    def alive(self) -> bool:
        return any(member.running for member in self.progress)

    @property
    def kept(self) -> Params:
        return self.state.params if self.best is None else self.best

    def latest_progress(self, stretch: Stretch) -> Progress:
        """A single run's, as if its latest weights were the kept ones."""
        progress = msgspec.structs.replace(self.progress[0], best_step=None)
        progress.set_scores(
            {k.removeprefix("valid_"): float(x) for k, [x] in stretch.evaluation.items()}
        )
        return progress

    def run(self, until: int) -> Iterator[Stretch]:
        """Train up to step `until`. The state is whole, and may be saved, at each yield."""
        step, members = self.step, len(self.seeds)
        if step >= until or not self.alive:
            return
        tokens = members * self.config.train.batch * self.feeder.width
        pace = self.flops_per_token * tokens / GUESSED_FLOPS
        feed = self.next_feed(step, min(until, step + SETTLING_STEPS), pace)
        began_at, settled = step, np.zeros(2)
        # A stretch of no steps compiles the program, which keeps that out of the timing.
        idle = self.advance(self.state, feed._replace(steps=np.int32(0)))
        self.state, _ = jax.block_until_ready(idle)
        while step < until and self.alive:
            began, steps = time.perf_counter(), int(feed.steps)
            self.state, log = self.advance(self.state, feed)
            first, step = step, step + steps
            if step < until:
                feed = self.next_feed(step, until, pace)  # While the device works.
            metrics = {k: np.asarray(v).reshape(members, -1)[:, :steps] for k, v in log.items()}
            seconds = time.perf_counter() - began
            pace = self.layout.agree(seconds / steps)
            self.record(first, metrics, seconds / members)
            timing = np.array([metrics["tokens"].sum(), seconds])
            settled += timing * (first > began_at)
            self.record_speed(*(settled if settled.any() else timing).tolist())
            due = step == self.config.train.steps or not step % self.eval_every
            evaluation = self.evaluate() if due and self.validate.targets else {}
            self.summarise(step)
            yield Stretch(first, metrics, evaluation)

    def feed(self, seeds: Sequence[int], first: int, steps: int) -> Feed:
        feed = self.feeder.feed(seeds, first, steps)
        return feed._replace(batch=self.layout.put_rows(feed.batch))

    def next_feed(self, step: int, until: int, pace: float) -> Feed:
        """As many steps as fill a stretch, without passing an evaluation or a checkpoint."""
        train = self.config.train
        limits = [until - step, self.feeder.max_steps, math.ceil(STRETCH_SECONDS / pace)]
        limits += [n - step % n for n in (self.eval_every, train.save_every, train.keep_every) if n]
        return self.feed(self.seeds, step, min(limits))

    def record(self, first: int, metrics: Curves, seconds: float) -> None:
        reached = np.ravel(np.asarray(self.state.step)).tolist()
        rows = zip(self.progress, reached, metrics["loss"], metrics["tokens"], strict=True)
        for member, step, losses, tokens in rows:
            if not member.running:
                continue
            member.step, member.seconds = step, member.seconds + seconds
            if taken := step - first:
                member.tokens += int(tokens[:taken].sum(dtype=np.float64))
                if member.first_loss is None:
                    member.first_loss = float(losses[0])
                if member.best_step is None:
                    member.set_scores({})
            if taken < len(losses):
                member.diverged_at, member.train_loss = step + 1, None
        for name, earlier in self.recent.items():
            self.recent[name] = np.hstack([earlier, metrics[name]])[:, -MAX_WINDOW:]

    def summarise(self, step: int) -> None:
        rows = zip(self.progress, self.recent["loss"], self.recent["tokens"], strict=True)
        for member, losses, tokens in rows:
            if member.diverged_at is None and member.step == step:
                member.summarise(losses, tokens, self.config.train.steps)

    def record_speed(self, tokens: float, seconds: float) -> None:
        peak = self.layout.peak_flops(self.config.train.dtype)
        for member in self.progress:
            member.tokens_per_second = tokens / seconds
            member.utilisation = peak and tokens / seconds * self.flops_per_token / peak

    def scores(self, params: Params) -> dict[str, NDArray]:
        """[members], on validation."""
        scores = self.validate(params, self.recipe.model)
        return {name: np.ravel(scores[name]) for name in ("loss", *self.config.scores)}

    def evaluate(self) -> dict[str, NDArray]:
        """A scheduled evaluation: the only kind that can choose the kept model, or end a run."""
        scores, train = self.scores(self.state.params), self.config.train
        better = np.zeros(len(self.progress), bool)
        for index, member in enumerate(self.progress):
            own = {name: float(values[index]) for name, values in scores.items()}
            if not member.running:
                continue
            if not math.isfinite(own["loss"]):
                member.diverged_at = member.step
                continue
            if member.best_step is None or rank(own, train.metric) < member.rank(train.metric):
                member.set_scores(own)
                member.best_step, better[index] = member.step if self.keeps_best else None, True
            if reaches(own, train.metric, train.target):
                member.target_step = member.step
        if train.target:
            self.state = self.state._replace(diverged=self.layout.put_weights(self.ended()))
        if self.keeps_best and better.any():
            better = better.reshape(self.state.step.shape)
            self.best = Program(choose)(better, self.state.params, self.kept)
        return {f"valid_{name}": values for name, values in scores.items()}
