"""What a model expects and attends to while it reads a prompt.

Axes: L layers, H heads, T tokens, V vocabulary.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxgpt.accel.programs import Program, Tuning, length_of
from jaxgpt.config import Model
from jaxgpt.data.tokenizers import Tokenizer
from jaxgpt.errors import UserError
from jaxgpt.model.gpt import check_ids, gpt_apply
from jaxgpt.model.specs import Params
from jaxgpt.runs.run import Run, load
from jaxgpt.sampling.generate import round_up
from jaxgpt.sampling.text import encode_prompt

# Prompts are padded to a power of two from here on, so that few programs serve every length.
SHORTEST_PASS = 64
CHARACTER_BYTES = 4


class Candidate(NamedTuple):
    token: str
    id: int
    probability: float


@dataclass(frozen=True, eq=False)
class Inspection:
    """What a model made of one prompt: losses, probabilities and attention."""

    tokens: list[str]
    """The text of each token that the model read, a list's opening boundary included."""
    ids: NDArray = field(repr=False)
    loss: NDArray = field(repr=False)
    """[T], in nats, given the tokens before. Nothing predicts the first, so its loss is NaN."""
    probabilities: NDArray = field(repr=False)
    """[T, V]: of the token that follows each one."""
    attention: NDArray = field(repr=False)
    """[L, H, T, T]: row t holds how much token t takes from each token up to itself."""
    dropped: int
    """How many tokens at the start of the prompt did not fit in the context."""
    tokenizer: Tokenizer = field(repr=False)

    def next(self, count: int = 10) -> list[Candidate]:
        """The likeliest tokens after the prompt, the likeliest first."""
        last = self.probabilities[-1]
        ids = np.argsort(-last, kind="stable")[:count].tolist()
        return [Candidate(self.tokenizer.decode([i]), i, float(last[i])) for i in ids]

    def _repr_html_(self) -> str:
        """What Jupyter shows."""
        from jaxgpt.reports.run_display import display_inspection

        return display_inspection(self)


def inspect(run: Run | str | Path, prompt: str = "") -> Inspection:
    """One forward pass of a run's kept model over `prompt`, or over as much of its end as fits.

    Given no prompt, a model of answers reads the first held-out one.
    """
    run = run if isinstance(run, Run) else load(run)
    if run.config.data.has_answers and not prompt:
        return inspect_ids(run, run.held_out(1)[0].prompt)
    return inspect_ids(run, encode_prompt(prompt, run.tokenizer, run.config))


def inspect_ids(run: Run, prompt: Sequence[int]) -> Inspection:
    model = run.model
    ids = np.array(prompt[-model.context :], np.int32)
    check_ids(ids, model)
    T = len(ids)
    size = min(model.context, max(SHORTEST_PASS, round_up(T)))
    program = Program(log_probs_and_attention, Tuning().for_length(length_of(run.parameters, size)))
    outputs = program(run.params, np.pad(ids, (0, size - T)), model)
    log_probs, attention = jax.device_get(outputs)
    if np.isnan(log_probs[:T]).any():
        raise UserError("the model's output is not finite; train it with a lower optim.lr")
    return Inspection(
        tokens=token_texts(ids.tolist(), run.tokenizer),
        ids=ids,
        loss=np.insert(-log_probs[np.arange(T - 1), ids[1:]], 0, np.nan),
        probabilities=np.exp(log_probs[:T]),
        attention=attention[..., :T, :T],
        dropped=len(prompt) - T,
        tokenizer=run.tokenizer,
    )


def log_probs_and_attention(params: Params, ids: Array, model: Model) -> tuple[Array, Array]:
    """[T] -> log probabilities [T, V] and attention weights [L, H, T, T]."""
    logits, activations = gpt_apply(params, ids, model, capture=True)
    # A plugin's block may have no attention, and so no heads.
    none = jax.numpy.zeros((model.layers, 0, len(ids), len(ids)), np.float32)
    return jax.nn.log_softmax(logits), activations.get("attention", none)


def token_texts(ids: Sequence[int], tokenizer: Tokenizer) -> list[str]:
    """What each token adds to the text. A character cut into tokens goes to the last of them."""
    texts, start, before = [], 0, ""
    for end in range(1, len(ids) + 1):
        text = tokenizer.decode(ids[start:end], before)
        if text.endswith("\ufffd") and end < min(start + CHARACTER_BYTES, len(ids)):
            texts.append("")
        else:
            texts.append(text)
            start, before = end, text
    return texts


def label(token: str) -> str:
    """A token's text with nothing invisible in it."""
    shown = (c if c.isprintable() else repr(c)[1:-1] for c in token.replace(" ", "␣"))
    return "".join(shown) or "…"
