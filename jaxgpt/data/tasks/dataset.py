"""A task's held-out examples, and a sample or all of those that it trains on."""

import hashlib
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar, cast

import jax
import numpy as np
from jax import Array
from msgspec.structs import replace
from numpy.typing import NDArray

from jaxgpt.config import Config, Data, Model
from jaxgpt.data.dataset import Dataset, Split, data_hash
from jaxgpt.data.draws import random_bits, scramble
from jaxgpt.data.tasks.generator import Generator, is_held_out, prompt_hash
from jaxgpt.data.tasks.table import HELD_OUT, TASKS, Task
from jaxgpt.data.tokenizers import CharTokenizer, Tokenizer, WordTokenizer
from jaxgpt.errors import UserError
from jaxgpt.parts import with_options
from jaxgpt.parts.faults import explain
from jaxgpt.parts.registry import call

Result = TypeVar("Result")

# Validation runs often, and the test once.
WANTED = {"valid": 2_000, "test": 10_000}
# Examples made in one call, and in all for one split.
ROUND, MAX_DRAWS = 2**14, 2**22


class Examples(NamedTuple):
    prompts: NDArray
    answers: NDArray

    def take(self, chosen: NDArray | slice) -> "Examples":
        return Examples(self.prompts[chosen], self.answers[chosen])

    def hashes(self) -> NDArray:
        """Of the prompts."""
        weights = random_bits(0, "distinct", np.arange(self.prompts.shape[1]))
        return self.prompts.astype(np.uint64) @ weights

    def distinct(self) -> "Examples":
        return self.take(np.sort(np.unique(self.hashes(), return_index=True)[1]))

    def split(self, tokenizer: Tokenizer) -> Split:
        rows = np.hstack(self)
        edges = np.append(0, np.cumsum((rows >= 0).sum(1)))
        answers = np.stack([edges[1:] - (self.answers >= 0).sum(1), edges[1:] - 1], 1)
        counts = np.bincount(self.answers[self.answers >= 0]).tolist()
        size = sum(count * tokenizer.count_bytes(token) for token, count in enumerate(counts))
        return Split(rows[rows >= 0].astype(tokenizer.dtype), edges, size, answers)


def joined(parts: list[Examples]) -> Examples:
    return Examples(*map(np.vstack, zip(*parts, strict=True)))


class Maker:
    """A task with the options of a model."""

    def __init__(self, name: str, model: Model) -> None:
        self.name, self.task, self.model = name, cast(Task, TASKS[name]), model
        self.tokenizer = self.vocabulary()
        self.size = self.task.size and self.call(self.task.size)
        self.compiled = jax.jit(jax.vmap(self.numbered))

    def call(self, function: Callable[..., Result], *args: Array) -> Result:
        try:
            with jax.numpy_rank_promotion("allow"):
                return call(function, self.task, self.model, args, {})
        except UserError:
            raise
        except Exception as error:
            raise self.fault(explain(error)) from error

    def fault(self, what: str) -> UserError:
        return UserError(f"data.task {self.name!r} {what}")

    def vocabulary(self) -> Tokenizer:
        given = self.call(self.task.tokens) if callable(self.task.tokens) else self.task.tokens
        pieces = list(given) if isinstance(given, Iterable) else None
        if pieces is None or not all(isinstance(piece, str) for piece in pieces):
            raise self.fault("needs the text of each token; give a string or a list of strings")
        kind = CharTokenizer if isinstance(given, str) else WordTokenizer
        odd = [piece for piece in pieces if list(kind.split(piece)) != [piece] or piece == "\n"]
        if odd or len(set(pieces)) < max(len(pieces), 1):
            raise self.fault("needs distinct tokens: characters, or runs of letters and digits")
        return kind(pieces)

    def make(self, key: Array, progress: Array) -> tuple[Array, Array]:
        example = self.call(self.task.apply, key, progress)
        parts = example if isinstance(example, tuple) and len(example) == 2 else [np.empty(0)]
        if not all(getattr(x, "ndim", 0) == 1 and len(x) and x.dtype.kind in "iu" for x in parts):
            raise self.fault("must return a prompt and an answer, each a vector of token ids")
        return jax.numpy.int32(example[0]), jax.numpy.int32(example[1])

    def numbered(self, number: Array, progress: Array) -> tuple[Array, Array]:
        key = number if self.size else jax.random.fold_in(jax.random.key(0), number)
        return self.make(key, progress)

    def draw(self, numbers: NDArray, progress: NDArray | float = 1.0) -> Examples:
        progress = np.broadcast_to(np.float32(progress), numbers.shape)
        prompts, answers = jax.device_get(self.compiled(numbers.astype(np.int32), progress))
        if (largest := max(prompts.max(), answers.max())) >= self.tokenizer.vocab_size:
            raise self.fault(f"gives the id {largest}, but has {self.tokenizer.vocab_size} tokens")
        for real in prompts[:, ::-1] >= 0, answers >= 0:
            if not real[:, 0].all() or (real[:, 1:] > real[:, :-1]).any():
                raise self.fault("may pad only before a prompt and after an answer, not all of one")
        return Examples(prompts.clip(-1), answers.clip(-1))

    def held_out(self, name: str, data: Data) -> Examples:
        """As at the end of training, until there are enough or no new ones come."""
        found: list[Examples] = []
        seen: set[int] = set()
        for first in range(0, MAX_DRAWS, ROUND):
            drawn, before = self.draw(first + np.arange(ROUND)), len(seen)
            chosen = is_held_out(prompt_hash(drawn.prompts), data)[HELD_OUT.index(name)]
            found.append(drawn.take(chosen))
            seen.update(found[-1].hashes().tolist())
            if len(seen) >= WANTED[name] or len(seen) == before:
                break
        return joined(found).distinct().take(slice(WANTED[name]))

    def for_split(self, name: str) -> "Maker":
        options = dict(self.model.options)
        changes = {key: own for key in options if (own := options.get(f"{name}_{key}"))}
        if not changes:
            return self
        maker = Maker(self.name, replace(self.model, options=tuple((options | changes).items())))
        if maker.tokenizer.describe() != self.tokenizer.describe():
            raise self.fault(f"would have other tokens under options.{name}_{min(changes)}")
        return maker

    def all_splits(self, data: Data) -> list[Examples]:
        """Of a finite task, in just the shares that are asked for."""
        if not 0 < (size := self.size or 0) <= MAX_DRAWS:
            raise self.fault(f"has {size:,} examples; a finite task can have 1 to {MAX_DRAWS:,}")
        every = self.draw(np.arange(size))
        rank = np.unique(scramble(every.hashes()), return_inverse=True)[1]
        valid, test = is_held_out(rank / (rank.max() + 1), data)
        return [every.take(chosen) for chosen in (~valid & ~test, valid, test)]


def load_task(config: Config) -> Dataset:
    data, maker = config.data, Maker(config.data.task, with_options(config, "data").model)
    if maker.task.size:
        parts = maker.all_splits(data)
    else:
        sample = maker.draw(MAX_DRAWS + np.arange(ROUND), np.arange(ROUND) / ROUND)
        held = np.logical_or(*is_held_out(prompt_hash(sample.prompts), data))
        parts = [sample.take(~held), *(maker.for_split(s).held_out(s, data) for s in HELD_OUT)]
    if not len(parts[0].prompts):
        raise maker.fault("has no example to train on; lower data.valid and data.test")
    content = hashlib.sha256(b"".join(x.tobytes() for part in parts for x in part)).hexdigest()
    digest, generator = data_hash(content, maker.tokenizer), None
    if not maker.task.size:
        generator = Generator(digest, data, bool((parts[0].prompts < 0).any()), maker.make)
    train, valid, test = (part.split(maker.tokenizer) for part in parts)
    return Dataset(maker.tokenizer, train, valid, test, digest, task=generator)
