"""Sampling in terms of text: prompts in, samples out."""

import bisect
import collections
import contextlib
import gc
from collections.abc import Iterator, Sequence
from itertools import cycle

import jax
import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from jaxgpt.config import Config
from jaxgpt.data.dataset import needs_mark, on_own_line
from jaxgpt.data.pretrained import PretrainedTokenizer
from jaxgpt.data.reading import END
from jaxgpt.data.tokenizers import Tokenizer
from jaxgpt.errors import UserError
from jaxgpt.model.init import count_parameters, gpt_shapes
from jaxgpt.model.specs import Params
from jaxgpt.sampling.generate import MAX_ROWS, SMALL_MODEL, generate


class Continuation(msgspec.Struct, gc=False):
    """One sample. A closing boundary is among the tokens but not in the text."""

    text: str
    tokens: list[int]
    probabilities: list[float]
    new: bool | None = None
    """For a list: whether prompt and text together are absent from the training data."""
    prompt: str = ""

    def __str__(self) -> str:
        return self.text


Prompt = tuple[str, Sequence[int]]
"""Its text, and the ids that the model reads."""


def novelty(samples: list[Continuation]) -> dict[str, int]:
    """How many of a list's samples are new and how many are not; empty for running text."""
    if not samples or samples[0].new is None:
        return {}
    new = sum(bool(sample.new) for sample in samples)
    return {"new": new, "in_training_data": len(samples) - new}


def encode_prompt(prompt: str, tokenizer: Tokenizer, config: Config) -> list[int]:
    """The ids that the model reads. A list's item starts at a boundary, as does an empty prompt."""
    prompt, data = tokenizer.tidy(prompt), config.data
    if isinstance(tokenizer, PretrainedTokenizer) and (data.mode == "stream" or data.has_answers):
        return tokenizer.encode_prompts([on_own_line(prompt, data)])[0]
    ids, boundary = tokenizer.encode(prompt).tolist(), [tokenizer.boundary or 0]
    if data.mode == "stream" or data.task:
        return ids or boundary
    if "\n" in prompt and not (data.has_answers and tokenizer.end == END):
        raise UserError(
            "this model was trained on single lines; leave the newline out of the prompt"
        )
    return tokenizer.opening + ids + boundary * needs_mark(prompt, tokenizer, data)


def end_tokens(tokenizer: Tokenizer, config: Config) -> list[int]:
    """What ends a sample. In running text, a newline that serves as the boundary does not."""
    documents = config.data.separator and tokenizer.end == END
    if tokenizer.boundary is None or not (config.data.mode == "lines" or documents):
        return []
    return [tokenizer.boundary, *tokenizer.other_ends]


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
    prompts: Sequence[str] | None = None,
) -> list[Continuation]:
    """The samples that `config.sample` asks for; with `prompts`, as many for each, in order."""
    prompts = [config.sample.prompt] if prompts is None else prompts
    if isinstance(tokenizer, PretrainedTokenizer):
        prompts = [on_own_line(prompt, config.data) for prompt in prompts]
    encoded = [(prompt, encode_prompt(prompt, tokenizer, config)) for prompt in prompts]
    return continue_all(params, tokenizer, config, encoded, seed, uniforms)


def compile_sampler(tokenizer: Tokenizer, config: Config) -> None:
    """Sample a little from zero weights, so that a small model's first samples need not wait."""
    model, sample = config.model, config.sample
    if config.data.has_answers or count_parameters(model) > SMALL_MODEL:
        return
    # Running text goes on past the context, which takes another program. Lines seldom do.
    enough = model.context + (not end_tokens(tokenizer, config))
    sample = replace(sample, length=min(sample.length, enough), count=min(sample.count, MAX_ROWS))
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), gpt_shapes(model))
    sample_text(jax.device_put(zeros), tokenizer, replace(config, sample=sample))


def continue_all(
    params: Params,
    tokenizer: Tokenizer,
    config: Config,
    prompts: Sequence[Prompt],
    seed: int,
    uniforms: ArrayLike | None = None,
) -> list[Continuation]:
    """Prompts of one length share a batch. A sample's draws depend on its place alone."""
    count, length = config.sample.count, config.sample.length
    if len(prompts) == 1:
        return continue_batch(params, tokenizer, config, prompts, seed, uniforms, None)
    total = replace(config.sample, count=count * len(prompts)).count  # It checks the limit.
    if uniforms is not None and np.shape(uniforms) != (total, length):
        raise UserError(f"uniforms must have the shape {(total, length)}")
    batches: dict[tuple[int, str], list[int]] = collections.defaultdict(list)
    for index, (text, ids) in enumerate(prompts):
        # Stop text may begin with the space that a word takes after some characters.
        kind = min(len(ids), config.model.context), config.sample.stop and text[-1:]
        batches[kind] += range(index * count, (index + 1) * count)
    found: dict[int, Continuation] = {}
    for rows in filter(None, batches.values()):
        own = replace(config, sample=replace(config.sample, count=len(rows)))
        draws = None if uniforms is None else np.asarray(uniforms)[rows]
        batch = [prompts[row // count] for row in rows]
        samples = continue_batch(params, tokenizer, own, batch, seed, draws, np.array(rows))
        found.update(zip(rows, samples, strict=True))
    return [found[row] for row in range(total)]


def continue_batch(
    params: Params,
    tokenizer: Tokenizer,
    config: Config,
    prompts: Sequence[Prompt],
    seed: int,
    uniforms: ArrayLike | None,
    numbers: NDArray | None,
) -> list[Continuation]:
    """One prompt for all samples, or one for each."""
    tidied = [tokenizer.tidy(prompt) for prompt, _ in prompts]
    stop_text = tokenizer.tidy(config.sample.stop)
    ends = end_tokens(tokenizer, config)

    def text_of(ids: list[int], before: str) -> str:
        return tokenizer.decode(ids[:-1] if ids and ids[-1] in ends else ids, before)

    def stop(row: NDArray, seen: int) -> int | None:
        # A token is at least a byte, so stop text that ends in new tokens begins after `first`.
        first = max(seen - len(stop_text.encode()), 0)
        before = tokenizer.decode([int(row[first - 1])]) if first else tidied[0]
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
        np.array([ids[-config.model.context :] for _, ids in prompts], np.int32),
        config.sample,
        end=ends,
        seed=seed,
        uniforms=uniforms,
        stop=stop if stop_text else None,
        numbers=numbers,
    )
    real = np.arange(tokens.shape[1]) < lengths[:, None]
    ids, probs = tokens[real].tolist(), probabilities[real].tolist()
    edges = np.cumsum(lengths).tolist()
    with uncollected():
        spans = map(slice, [0, *edges], edges)
        samples = [
            Continuation(text_of(own := ids[span], prompt), own, probs[span], None, prompt)
            for span, prompt in zip(spans, cycle(tidied))
        ]
    if stop_text:
        for sample in samples:  # The last token may run on past the stop text.
            sample.text = "".join(sample.text.partition(stop_text)[:2])
    return samples
