"""Sampling in terms of text: a prompt in, samples out."""

import bisect
import contextlib
import gc
from collections.abc import Iterator

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxgpt.config import Config
from jaxgpt.data.reading import END
from jaxgpt.data.tokenizers import Tokenizer
from jaxgpt.errors import UserError
from jaxgpt.model.specs import Params
from jaxgpt.sampling.generate import generate


class Continuation(msgspec.Struct, gc=False):
    """One sample. A closing boundary is among the tokens but not in the text."""

    text: str
    tokens: list[int]
    probabilities: list[float]
    new: bool | None = None
    """For a list: whether prompt and text together are absent from the training data."""

    def __str__(self) -> str:
        return self.text


def novelty(samples: list[Continuation]) -> dict[str, int]:
    """How many of a list's samples are new and how many are not; empty for running text."""
    if not samples or samples[0].new is None:
        return {}
    new = sum(bool(sample.new) for sample in samples)
    return {"new": new, "in_training_data": len(samples) - new}


def encode_prompt(prompt: str, tokenizer: Tokenizer, config: Config) -> list[int]:
    """The ids that the model reads. A list's item starts at a boundary, as does an empty prompt."""
    ids = tokenizer.encode(tokenizer.tidy(prompt)).tolist()
    if config.data.mode == "stream" or config.data.task:
        return ids or [tokenizer.boundary or 0]
    if "\n" in tokenizer.tidy(prompt):
        raise UserError(
            "this model was trained on single lines; leave the newline out of the prompt"
        )
    return [tokenizer.boundary or 0, *ids]


def end_token(tokenizer: Tokenizer, config: Config) -> int | None:
    """What ends a sample. In running text, a newline that serves as the boundary does not."""
    documents = config.data.separator and tokenizer.end == END
    return tokenizer.boundary if config.data.mode == "lines" or documents else None


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Looking for garbage among many new lists takes a third of the time of sampling names."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def sample_text(
    params: Params,
    tokenizer: Tokenizer,
    config: Config,
    *,
    seed: int = 0,
    uniforms: ArrayLike | None = None,
) -> list[Continuation]:
    """The samples that `config.sample` asks for."""
    prompt, stop_text = tokenizer.tidy(config.sample.prompt), tokenizer.tidy(config.sample.stop)
    end = end_token(tokenizer, config)

    def text_of(ids: list[int], before: str = prompt) -> str:
        return tokenizer.decode(ids[:-1] if ids and ids[-1] == end else ids, before)

    def stop(row: NDArray, seen: int) -> int | None:
        # A token is at least a byte, so stop text that ends in new tokens begins after `first`.
        first = max(seen - len(stop_text.encode()), 0)
        before = tokenizer.decode([int(row[first - 1])]) if first else prompt
        ids = row[first:].tolist()
        if stop_text not in text_of(ids, before):
            return None
        lengths = range(len(ids) + 1)
        return first + bisect.bisect(
            lengths, False, key=lambda n: stop_text in text_of(ids[:n], before)
        )

    tokens, probabilities, lengths = generate(
        params,
        config.model,
        encode_prompt(config.sample.prompt, tokenizer, config),
        config.sample,
        end=end,
        seed=seed,
        uniforms=uniforms,
        stop=stop if stop_text else None,
    )
    real = np.arange(tokens.shape[1]) < lengths[:, None]
    ids, probs = tokens[real].tolist(), probabilities[real].tolist()
    ends = np.cumsum(lengths).tolist()
    with uncollected():
        spans = map(slice, [0, *ends], ends)
        samples = [Continuation(text_of(ids[span]), ids[span], probs[span]) for span in spans]
    if stop_text:
        for sample in samples:  # The last token may run on past the stop text.
            sample.text = "".join(sample.text.partition(stop_text)[:2])
    return samples
