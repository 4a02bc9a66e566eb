"""Starting from another run's model: what it hands down, and a recipe that does not wreck it."""

import contextlib
import hashlib
import logging
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np
from msgspec.structs import replace

from jaxgpt.config import LENGTHS, Config, Data, budget_of, flatten, override
from jaxgpt.config import preset as named_preset
from jaxgpt.data.corpus import is_corpus
from jaxgpt.data.dataset import tokenize, tokenize_examples
from jaxgpt.data.files import reader_of
from jaxgpt.data.load import load_dataset
from jaxgpt.data.pretrained import PretrainedTokenizer
from jaxgpt.data.tokenizers import Tokenizer
from jaxgpt.engine.budget import for_dataset
from jaxgpt.errors import UserError
from jaxgpt.model.init import check_shapes
from jaxgpt.model.specs import Params
from jaxgpt.parts import declared_options
from jaxgpt.runs.configure import ANSWERS, data_changes, model_source
from jaxgpt.runs.directory import RunDirectory, summary
from jaxgpt.runs.run import load

log = logging.getLogger("jaxgpt")

RECIPE = {
    "optim": {"name": "adamw", "b1": 0.9, "b2": 0.99, "clip": 1.0, "schedule": "linear"},
    "train": {"steps": 200, "eval_every": 25, "keep": "best"},
}
# Adam's safe rate falls with the width. This gives GPT-2 5e-5.
RATE_TIMES_WIDTH = 0.04
STEP_TOKENS = 2048
MAX_BATCH = 32
# Running text fills every window, and attention's memory grows with the square of its length.
MAX_WINDOW = 1024
MEASURED_ITEMS = 256
EPOCHS, MIN_STEPS, MIN_EVAL_EVERY = 3, 30, 5
# For a model that first learns answers here: a few held-out prompts, answered greedily.
ANSWERING = {"count": 3, "temperature": 0.0, "top_k": 0}
# Tokens times width in one pass. This gives GPT-2 one window at a time, which a laptop holds.
PASS_NUMBERS = 2**20
TOKENIZER_KEYS = ("data.tokenizer", "data.vocab_size")
INHERITED = ("model.", *TOKENIZER_KEYS)
# The default recipe follows these settings, and the data.
SIZES = ("model.context", "train.batch", *LENGTHS)


class FineTuning:
    """All that the run `init` hands down, loaded once for any number of fine-tunes."""

    def __init__(self, init: str | Path) -> None:
        self.init, self.parent = init, load(init)
        self.tokenizer = self.parent.tokenizer
        path, digest = self.parent.path.resolve(), weights_hash(self.parent.params)
        self.origin = {"init": str(path), "init_hash": digest}
        """What a manifest says of the starting point."""

    def check(self, config: Config) -> None:
        check_inherited(flatten(config), self.parent.config, self.init)

    def params(self, config: Config) -> Params:
        """The starting weights, for a config that has passed `check`."""
        check_shapes(params := shorten(self.parent.params, config.model.context), config.model)
        return params


def inherit(init: str | Path, changes: dict[str, Any], preset: str | None = None) -> Config:
    """The config for fine-tuning the run `init`, with `changes` by dotted key.

    A `preset` gives only its `optim` and `train` sections.
    """
    directory = RunDirectory(Path(init))
    if directory.manifest()["data_hash"] is None and not changes.get("data.path"):
        raise UserError(f"{init} has no data of its own; name a file to train on")
    parent = directory.config()
    config = Config(data=parent.data, model=parent.model, sample=parent.sample)
    other_task = changes.get("data.task", parent.data.task) != parent.data.task
    if other_task or not is_same_text(changes.get("data.path", parent.data.path), directory):
        # The parent's splits and encoding say nothing about another text.
        kept = {key: getattr(parent.data, key) for key in ("mode", "tokenizer", "vocab_size")}
        config = override(config, data=Data(**kept, **answer_settings(parent.data, changes)))
    # The options of the parent's loss, optimizer and task stay behind with them.
    options = tuple(item for item in parent.model.options if item[0] in declared_options(config))
    config = replace(config, model=replace(parent.model, options=options))
    if is_corpus(changes.get("data.path")):
        # Opening the folder compares its tokenizer with the inherited one, whatever their names.
        changes = {key: value for key, value in changes.items() if key not in TOKENIZER_KEYS}
    check_inherited(flatten(config) | changes, parent, init)
    wanted, tokenizer = override(config, data_changes(changes)).data, directory.tokenizer()
    if wanted.has_answers and not parent.data.has_answers:
        config = override(config, sample=ANSWERING)
    windowed = isinstance(tokenizer, PretrainedTokenizer) and wanted.mode == "stream"
    if windowed and config.model.context > MAX_WINDOW and "model.context" not in changes:
        log.info("Using a context of %d tokens; model.context may raise it.", MAX_WINDOW)
        config = override(config, {"model.context": MAX_WINDOW})
    if preset:
        recipe = named_preset(preset)
        config = override(config, optim=recipe.optim, train=recipe.train)
    else:
        config = with_defaults(override(config, RECIPE), changes, wanted, tokenizer)
    return override(config, changes)


def followed(changes: dict[str, Any]) -> dict[str, Any]:
    """Those of the changes on which `inherit`'s defaults depend."""
    return data_changes(changes) | {key: changes[key] for key in SIZES if key in changes}


def answer_settings(parent: Data, changes: dict[str, Any]) -> dict[str, Any]:
    """Without them, a model of answers would be trained and scored on its prompts too."""
    if any(changes.get(key) for key in ANSWERS) or changes.get("data.mode") == "stream":
        return {}
    if parent.answer_field and "data.answer_field" not in changes:
        return {"field": parent.field, "answer_field": parent.answer_field}
    return {"answer_after": parent.answer_after}


def is_same_text(path: str | tuple[str, ...], parent: RunDirectory) -> bool:
    """With other splits, a fine-tune would be scored on text that its parent trained on."""
    data, data_hash = parent.config().data, parent.manifest()["data_hash"]
    if path == data.path or data_hash is None or is_corpus(path):
        return path == data.path
    if all(getattr(data, key) == getattr(Data(), key) for key in ("split", "valid", "test")):
        return False  # It makes no difference.
    with contextlib.suppress(UserError):
        return load_dataset(replace(data, path=path), parent.tokenizer()).digest == data_hash
    return False


def with_defaults(
    config: Config, changes: dict[str, Any], data: Data, tokenizer: Tokenizer
) -> Config:
    """A rate, batch and length that suit the model, the data and what the user has set."""
    given = {key: changes[key] for key in SIZES if key in changes}
    model, train = (config := override(config, given)).model, config.train
    count, length = measure(data, tokenizer)
    length = min(length or model.context, model.context)
    whole_lines = data.mode == "lines" and not data.has_answers
    batch = MAX_BATCH if whole_lines else min(max(STEP_TOKENS // length, 1), MAX_BATCH)
    batch = train.batch if "train.batch" in given else batch
    steps, every = train.steps, int(train.eval_every)
    if count and data.has_answers and isinstance(tokenizer, PretrainedTokenizer):
        # Such a model soon has a short list by heart, and is then past its best.
        epoch = math.ceil(count / batch)
        every = min(every, max(epoch // 2, MIN_EVAL_EVERY))
        steps = steps if "train.steps" in given else min(steps, max(EPOCHS * epoch, MIN_STEPS))
    if budget_of(config):
        planned = override(config, changes | {"train.batch": batch, "optim.warmup": 0})
        steps = for_dataset(planned, load_dataset(planned, tokenizer)).train.steps
    rows = max(PASS_NUMBERS // (length * model.width), 1)
    rate = float(f"{RATE_TIMES_WIDTH * model.widening / model.width:.1g}")
    passes = math.ceil(batch / rows)
    return override(
        config,
        optim={"lr": rate, "warmup": steps // 10},
        train={"steps": steps, "eval_every": every, "batch": batch, "accumulate": passes},
    )


def measure(data: Data, tokenizer: Tokenizer) -> tuple[int, int]:
    """How many items a list has, and about how many tokens each; zeros for other data."""
    if data.mode == "lines" and not data.task:
        with contextlib.suppress(UserError):  # Training says what is wrong with the data.
            reader = reader_of(data, tokenizer)._replace(quiet=True)
            items: list = reader.examples() if data.has_answers else reader.items(False)
            if some := items[:: len(items) // MEASURED_ITEMS + 1]:
                answers = data.has_answers
                split = (
                    tokenize_examples(some, tokenizer, data)
                    if answers
                    else tokenize(some, tokenizer)
                )
                return len(items), math.ceil(split.lengths.mean())
    return 0, 0


def check_inherited(settings: dict[str, Any], parent: Config, init: str | Path) -> None:
    """Of the architecture and tokenizer, only dropout and a shorter context may differ."""
    fixed = {key: value for key, value in flatten(parent).items() if key.startswith(INHERITED)}
    del fixed["model.dropout"]
    if isinstance(context := settings["model.context"], int) and context < parent.model.context:
        del fixed["model.context"]
    clashes = [
        f"{key} is {value!r} there, not {settings[key]!r}"
        for key, value in fixed.items()
        if settings[key] != value
    ]
    if clashes:
        raise UserError(
            f"the architecture and tokenizer come from {init} ({summary(clashes)}); leave such "
            "settings out: only model.dropout and a shorter model.context may differ"
        )


def starting_point(
    config: Config, init: str | Path | None, out: str | Path | None
) -> tuple[Tokenizer | None, Params | None, dict[str, Any]]:
    """The tokenizer and parameters that `init` hands down, and what the manifest says of it."""
    if (source := model_source(init, out)) is None:
        return None, None, {}
    if source != init:
        own = RunDirectory(Path(source))
        log.info("This run is a fine-tune of %s.", own.manifest()["init"])
        return own.tokenizer(), None, {key: own.manifest()[key] for key in ("init", "init_hash")}
    (start := FineTuning(source)).check(config)
    return start.tokenizer, start.params(config), start.origin


def shorten(params: Params, context: int) -> Params:
    return params | {"position": params["position"][:context]} if "position" in params else params


def weights_hash(params: Params) -> str:
    """What identifies a starting point, wherever its run is moved to."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(params):
        digest.update(np.ascontiguousarray(leaf).data)
    return digest.hexdigest()
