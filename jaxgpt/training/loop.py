"""The training loop: compiled stretches, with evaluation between them."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import msgspec
import numpy as np
import optax
from numpy.typing import NDArray

from jaxgpt.config import Config
from jaxgpt.data.batches import row_width
from jaxgpt.data.dataset import Dataset
from jaxgpt.model.init import count_parameters, gpt_shapes
from jaxgpt.model.specs import Params
from jaxgpt.training.evaluation import Evaluator
from jaxgpt.training.feed import Feed, Feeder
from jaxgpt.training.memory import check_fits, needed_bytes
from jaxgpt.training.optimizers import OPTIMIZERS
from jaxgpt.training.placement import Layout
from jaxgpt.training.step import Recipe, State, start
from jaxgpt.training.stretch import run_stretch

# Long enough to hide the host's work, short enough that Ctrl-C and the progress bar feel prompt.
STRETCH_SECONDS = 0.5
# A low guess at a machine's speed, which sizes the first stretch.
GUESSED_FLOPS = 1e10
SETTLING_STEPS = 32


class Progress(msgspec.Struct):
    """How far one run has come."""

    step: int = 0
    diverged_at: int | None = None
    train_loss: float | None = None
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


class Stretch(NamedTuple):
    """What the steps after `first` gave. The leading axis is of members."""

    first: int
    loss: NDArray
    lr: NDArray
    valid_loss: NDArray | None
    """After the last of these steps, if an evaluation was scheduled there."""


@jax.jit
def start_cohort(recipes: Recipe, params: Params | None) -> State:
    return jax.vmap(start, (0, None))(recipes, params)


@jax.jit
def choose(better: NDArray, new: Params, old: Params) -> Params:
    """A copy of `new` for the members that are `better`, and of `old` for the others."""
    return (jax.vmap(optax.tree.where) if better.ndim else optax.tree.where)(better, new, old)


class Trainer:
    """Trains one run, or a cohort of runs that differ only in seed and `optim` numbers."""

    def __init__(
        self, configs: Sequence[Config], dataset: Dataset, layout: Layout | None = None
    ) -> None:
        self.config = config = configs[0]
        self.layout = layout = layout or Layout()
        self.seeds = [member.seed for member in configs]
        self.cohort = len(configs) > 1
        recipes = [Recipe.of(member) for member in configs]
        self.recipe = jax.tree.map(lambda *x: np.stack(x), *recipes) if self.cohort else recipes[0]
        self.parameters = count_parameters(config.model)
        # First a lower bound, because laying out an absurd batch would itself exhaust memory.
        width, devices = row_width(dataset.train, config.model.context), layout.devices
        check_fits(needed_bytes(config, 1, width, devices))
        self.feeder = feeder = Feeder(config, dataset.train, len(configs), devices)
        copies = len(configs) * layout.sharing_memory
        check_fits(copies * needed_bytes(config, feeder.rows // devices, width, devices))
        plain = OPTIMIZERS[config.optim.name].elementwise
        tuning = layout.tuning(config.model, feeder.rows * width, self.cohort, plain)
        self.advance = run_stretch(tuning)
        self.validate = Evaluator(dataset.valid, config.model, layout)
        self.keeps_best = config.train.keep == "best" and dataset.valid.targets > 0
        every = config.train.eval_every
        self.eval_every = max(5, round(feeder.batcher.epoch_steps)) if every == "epoch" else every
        self.progress = [Progress() for _ in configs]
        self.state: State
        self.best: Params | None = None

    def begin(self, params: Params | None = None) -> None:
        """Start at step 0, from fresh parameters unless some are given."""
        program = start_cohort if self.cohort else start
        if self.layout.mesh:  # Made in place, so that no device holds all of the state.
            shardings = jax.tree.map(self.layout.of_weights, self.blank())
            program, params = jax.jit(program, out_shardings=shardings), jax.device_get(params)
        self.state = program(self.recipe, params)

    def snapshot(self) -> dict[str, Any]:
        """With `progress`, all that `restore` needs, on any layout."""
        arrays = {"params": self.state.params, "optimizer": jax.tree.leaves(self.state.optimizer)}
        return self.layout.fetch(arrays if self.best is None else arrays | {"best": self.best})

    def blank(self) -> State:
        """The shapes of the state."""
        begin = start_cohort if self.cohort else start
        return jax.eval_shape(begin, self.recipe, gpt_shapes(self.config.model))

    def snapshot_shapes(self, progress: list[Progress]) -> dict[str, Any]:
        blank = self.blank()
        shapes = {"params": blank.params, "optimizer": jax.tree.leaves(blank.optimizer)}
        has_best = any(member.best_step is not None for member in progress)
        return shapes | {"best": blank.params} if has_best else shapes

    def restore(self, arrays: dict[str, Any], progress: list[Progress]) -> None:
        blank = self.blank()
        self.progress = progress
        step = np.array([member.step for member in progress], np.int32).reshape(blank.step.shape)
        diverged = np.reshape([member.diverged_at is not None for member in progress], step.shape)
        optimizer = jax.tree.unflatten(jax.tree.structure(blank.optimizer), arrays["optimizer"])
        state = State(arrays["params"], optimizer, step, diverged, self.recipe)  # type: ignore[arg-type]
        self.state, self.best = self.layout.put_weights((state, arrays.get("best")))

    def scheduled_evaluations(self) -> NDArray:
        steps, every = self.config.train.steps, self.eval_every or self.config.train.steps
        return np.array([*range(every, steps, every), steps] if self.validate.targets else [], int)

    @property
    def step(self) -> int:
        return max(member.step for member in self.progress)

    @property
    def alive(self) -> bool:
        return any(member.diverged_at is None for member in self.progress)

    @property
    def kept(self) -> Params:
        return self.state.params if self.best is None else self.best

    def run(self, until: int) -> Iterator[Stretch]:
        """Train up to step `until`. The state is whole, and may be saved, at each yield."""
        step, members = self.step, len(self.seeds)
        if step >= until or not self.alive:
            return
        tokens = members * self.config.train.batch * self.feeder.width
        pace = self.flops_per_token() * tokens / GUESSED_FLOPS
        feed = self.next_feed(step, min(until, step + SETTLING_STEPS), pace)
        began_at, settled = step, np.zeros(2)
        # A stretch of no steps compiles the program, which keeps that out of the timing.
        self.state, _ = jax.block_until_ready(
            self.advance(self.state, feed._replace(steps=np.int32(0)), self.layout)
        )
        while step < until and self.alive:
            began, steps = time.perf_counter(), int(feed.steps)
            self.state, log = self.advance(self.state, feed, self.layout)
            first, step = step, step + steps
            if step < until:
                feed = self.next_feed(step, until, pace)  # While the device works.
            log = np.asarray(log).reshape(members, -1, 3)[:, :steps]
            seconds = time.perf_counter() - began
            pace = self.layout.agree(seconds / steps)
            self.record(first, log, seconds / members)
            timing = np.array([log[..., 2].sum(), seconds])
            settled += timing * (first > began_at)
            self.record_speed(*(settled if settled.any() else timing).tolist())
            due = step == self.config.train.steps or (
                self.eval_every and not step % self.eval_every
            )
            valid_loss = self.evaluate() if due and self.validate.targets else None
            yield Stretch(first, log[..., 0], log[..., 1], valid_loss)

    def next_feed(self, step: int, until: int, pace: float) -> Feed:
        """As many steps as fill a stretch, without passing an evaluation or a checkpoint."""
        limits = [until - step, self.feeder.most_steps, math.ceil(STRETCH_SECONDS / pace)]
        limits += [n - step % n for n in (self.eval_every, self.config.train.save_every) if n]
        feed = self.feeder.feed(self.seeds, step, min(limits))
        return feed._replace(batch=self.layout.put_rows(feed.batch))

    def flops_per_token(self) -> int:
        """Of the products in a forward and a backward pass, counted as in the PaLM paper."""
        model = self.config.model
        tables = (0 if model.tied else model.vocab_size) + model.context * (
            model.position == "learned"
        )
        attention = 2 * model.layers * model.width * self.feeder.width
        return 6 * (self.parameters - tables * model.width + attention)

    def record(self, first: int, log: NDArray, seconds: float) -> None:
        reached = np.ravel(np.asarray(self.state.step)).tolist()
        for member, step, rows in zip(self.progress, reached, log, strict=True):
            if member.diverged_at is not None:
                continue
            member.step, member.seconds = step, member.seconds + seconds
            if taken := step - first:
                member.train_loss = float(rows[taken - 1, 0])
                member.tokens += int(rows[:taken, 2].sum(dtype=np.float64))
                if member.best_step is None:
                    member.valid_loss = None
            if taken < len(rows):
                member.diverged_at = step + 1

    def record_speed(self, tokens: float, seconds: float) -> None:
        peak = self.layout.peak_flops(self.config.train.dtype)
        for member in self.progress:
            member.tokens_per_second = tokens / seconds
            member.utilisation = peak and tokens / seconds * self.flops_per_token() / peak

    def evaluate(self) -> NDArray:
        """A scheduled evaluation: the only kind that can choose the kept model."""
        losses = np.ravel(self.validate(self.state.params))
        better = np.zeros(len(losses), bool)
        for index, (member, loss) in enumerate(zip(self.progress, losses.tolist(), strict=True)):
            if member.diverged_at is not None:
                continue
            if not math.isfinite(loss):
                member.diverged_at = member.step
            elif member.best_step is None or member.valid_loss is None or loss < member.valid_loss:
                member.valid_loss, better[index] = loss, True
                member.best_step = member.step if self.keeps_best else None
        if self.keeps_best and better.any():
            self.best = choose(better.reshape(self.state.step.shape), self.state.params, self.kept)
        return losses
