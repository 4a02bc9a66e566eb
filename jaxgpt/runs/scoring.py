"""Scoring a trained model on a split, or on its task under other options."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
from msgspec.structs import replace

from jaxgpt.accel.placement import Layout
from jaxgpt.config import OPTIONS, Config, Model, Option, override
from jaxgpt.data.corpus import SPLITS
from jaxgpt.data.dataset import Split
from jaxgpt.data.load import load_dataset
from jaxgpt.data.tasks.table import HELD_OUT, TASKS
from jaxgpt.data.tokenizers import Tokenizer
from jaxgpt.engine.evaluation import Evaluator
from jaxgpt.errors import UserError, unknown
from jaxgpt.model.init import gpt_shapes
from jaxgpt.model.specs import Params
from jaxgpt.runs.answers import Wrong, wrong_answers
from jaxgpt.sampling.generate import round_up

MIN_ROW = 256


class Losses(NamedTuple):
    loss: float | None
    bits_per_byte: float | None
    tokens: int


class Evaluation(Losses):
    """`loss` is in nats per token. All figures are None when there are no tokens.

    It unpacks into `loss`, `bits_per_byte` and `tokens`; the rest are read by name.
    """

    accuracy: float | None = None
    """The share of scored tokens that are the model's likeliest."""
    exact_match: float | None = None
    """The share of answers that are right in every token; None without answers."""
    wrong: Sequence[Wrong] = ()

    def __repr__(self) -> str:
        shares = f"accuracy={self.accuracy}, exact_match={self.exact_match}"
        return f"{super().__repr__()[:-1]}, {shares})"


def score(
    params: Params, tokenizer: Tokenizer, config: Config, split: Split, wrong: int
) -> Evaluation:
    if wrong < 0:
        raise UserError(f"cannot list {wrong} wrong answers; give 0 or more")
    if not split.targets:
        return Evaluation(None, None, 0)
    if wrong and split.answers is None:
        raise UserError("this text has no answers, so none is wrong; leave out --wrong")
    layout = Layout.for_scoring(config.train, config.model, split)
    # A text that fills only part of a long context gets a row of about its own length.
    width = max(round_up(split.targets, bits=3), MIN_ROW) if split.boundaries is None else 0
    width *= width < config.model.context
    scores = Evaluator(split, config.model, layout, width, once=True)(layout.put_weights(params))
    means = {name: float(value) for name, value in scores.items()}
    found = Evaluation(means["loss"], split.bits_per_byte(means["loss"]), split.targets)
    found.accuracy, found.exact_match = means["accuracy"], means.get("exact_match")
    if wrong and found.exact_match != 1:
        found.wrong = wrong_answers(params, tokenizer, config, split, wrong)
    return found


def task_split(
    config: Config, tokenizer: Tokenizer, name: str, options: Mapping[str, Option]
) -> Split:
    """A split of the run's task, with some of the task's options changed."""
    if not config.data.task:
        raise UserError("options change a task's examples, and this run has no data.task")
    if name not in SPLITS:
        raise unknown("split", name, SPLITS)
    declared = TASKS[config.data.task].options
    changes = {key.removeprefix(OPTIONS): value for key, value in options.items()}
    for key in changes.keys() - declared.keys():
        raise unknown(f"option of the task {config.data.task}", key, declared)
    # The run's own `valid_digits` must not outrank the `digits` that are asked for now.
    reset = {f"{split}_{key}" for split in HELD_OUT for key in changes} & declared.keys()
    changed = override(config, options=dict.fromkeys(reset, 0) | changes)
    return getattr(load_dataset(changed, tokenizer), name)


def with_room(model: Model, split: Split) -> Model:
    """With a context that holds every example, if no weights depend on its length."""
    needed = int(split.lengths.max(initial=0))
    if needed <= model.context:
        return model
    longer = replace(model, context=needed)
    if jax.tree.leaves(gpt_shapes(longer)) != jax.tree.leaves(gpt_shapes(model)):
        raise UserError(
            f"these examples need a context of {needed} tokens, and the model has weights for "
            f"{model.context} positions; train with a longer model.context, or with "
            "model.position rope or none"
        )
    return longer
