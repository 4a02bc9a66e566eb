"""A model's answers to the prompts of a split."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from jaxgpt.config import Config, Sample
from jaxgpt.data.dataset import Split
from jaxgpt.data.pretrained import PretrainedTokenizer
from jaxgpt.data.tasks.dataset import Maker
from jaxgpt.data.tokenizers import Tokenizer
from jaxgpt.model.specs import Params
from jaxgpt.parts import with_options
from jaxgpt.sampling.text import Continuation, continue_all

# Examples that are answered at once in a search for wrong answers.
ROUND = 1024
# How far a wrong answer is followed past the longest right one.
OVERRUN = 8


class Example(NamedTuple):
    """Token ids, with the boundaries around them, if the tokenizer has one."""

    prompt: list[int]
    answer: list[int]

    def texts(self, tokenizer: Tokenizer) -> tuple[str, str]:
        asked, answer = ([token for token in part if token != tokenizer.boundary] for part in self)
        if isinstance(tokenizer, PretrainedTokenizer):  # In a chat, the boundary ends each turn.
            asked = self.prompt[len(tokenizer.prefix) :]
        prompt = tokenizer.decode(asked)
        return prompt, tokenizer.decode(answer, prompt)


class Answer(Continuation, gc=False):
    """A sample for a prompt whose answer is known."""

    expected: str = ""
    right: bool = False


class Wrong(NamedTuple):
    prompt: str
    expected: str
    given: str


def examples(split: Split) -> Iterator[Example]:
    if split.answers is not None and split.boundaries is not None:
        for start, (first, last) in zip(split.boundaries, split.answers.tolist(), strict=False):
            yield Example(
                split.tokens[start:first].tolist(), split.tokens[first : last + 1].tolist()
            )


def task_answer_length(config: Config) -> int:
    """A task has no token that ends an answer."""
    maker = Maker(config.data.task, with_options(config).model)
    return jax.eval_shape(maker.numbered, np.int32(0), np.float32(1))[1].shape[0]


def answer(
    params: Params,
    tokenizer: Tokenizer,
    config: Config,
    asked: Sequence[Example],
    uniforms: ArrayLike | None = None,
) -> list[Answer]:
    """One sample for each example. A task's is as long as the right answer."""
    texts = [example.texts(tokenizer) for example in asked]
    prompts = [(text, example.prompt) for (text, _), example in zip(texts, asked, strict=True)]
    length = config.sample.length
    if config.data.task and uniforms is None:
        length = min(length, max((len(example.answer) for example in asked), default=1))
    config = replace(config, sample=replace(config.sample, count=1, length=length))
    samples = continue_all(params, tokenizer, config, prompts, config.seed, uniforms)

    def judged(one: Continuation, example: Example, expected: str) -> Answer:
        own = slice(len(example.answer) if config.data.task else None)
        tokens, probabilities = one.tokens[own], one.probabilities[own]
        text = one.text if tokens == one.tokens else tokenizer.decode(tokens, one.prompt)
        right = tokens == example.answer
        return Answer(text, tokens, probabilities, None, one.prompt, expected, right)

    return list(map(judged, samples, asked, (expected for _, expected in texts)))


def wrong_answers(
    params: Params, tokenizer: Tokenizer, config: Config, split: Split, limit: int
) -> list[Wrong]:
    """The first examples that greedy decoding gets wrong, as exact match counts them."""
    found: list[Wrong] = []
    remaining = examples(split)
    while len(found) < limit and (asked := list(itertools.islice(remaining, ROUND))):
        length = max(len(example.answer) for example in asked) + OVERRUN
        greedy = replace(config, sample=Sample(length=length, temperature=0))
        given = answer(params, tokenizer, greedy, asked)
        found += [Wrong(one.prompt, one.expected, one.text) for one in given if not one.right]
    return found[:limit]
