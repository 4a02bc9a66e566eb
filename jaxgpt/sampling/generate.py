"""Continuing a prompt of token ids: any count and length, from a few compiled shapes."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxgpt.accel import machine
from jaxgpt.accel.machine import core_count
from jaxgpt.accel.programs import Length, Program, Tuning, length_of
from jaxgpt.config import Model, Sample
from jaxgpt.data.draws import random_uniform
from jaxgpt.errors import UserError
from jaxgpt.model.gpt import BLOCKS, check_ids
from jaxgpt.model.specs import Params
from jaxgpt.parts import Pinned, model_parts, pinned
from jaxgpt.sampling import few_rows
from jaxgpt.sampling.decode import (
    Request,
    Written,
    by_layer,
    cache_is_exact,
    prefill,
    write_cached,
    write_uncached,
)
from jaxgpt.sampling.pick import Picking

# Tokens per compiled call. Between calls Python looks for stop text and handles Ctrl-C.
CHUNK = 32
MAX_ROWS = 1024
CACHE_NUMBERS = 2**27
SLIDING_TOKENS = 4096
LONG_PROMPT = 1024
# Attention weights in one pass over many prompts.
PREFILL_WEIGHTS = 2**24
# Parameters × tokens that take no noticeable time. Rows within this are free, so that small
# models need few programs for all counts.
FREE_WORK, FREE_ROWS = 2**23, 32
# A notebook or a service samples again and again, so only the very smallest calls go unoptimised.
USUAL_CALLS = 16
# Up to this size, a core that takes its own rows is faster than one that shares each kernel.
SMALL_MODEL = 2**22


class Generated(NamedTuple):
    """Row i holds `lengths[i]` tokens, and the probability with which each was picked."""

    tokens: NDArray
    probabilities: NDArray
    lengths: NDArray


def generate(
    params: Params,
    model: Model,
    prompt: Sequence[int] | NDArray,
    sample: Sample,
    *,
    end: int | Sequence[int] | None = None,
    seed: int = 0,
    uniforms: ArrayLike | None = None,
    stop: Callable[[NDArray, int], int | None] | None = None,
    numbers: NDArray | None = None,
) -> Generated:
    """`sample.count` continuations of `prompt`, each up to an `end` or `sample.length` tokens.

    Each token takes one draw, from `uniforms` [count, length] or else from the seed. `stop` gets a
    row's tokens and how many of them it has seen before, and may give a length to end the row at.
    A `prompt` [count, T] has a row for each sample. `numbers` say which of the seed's draws each
    row takes, if not those of its own place.
    """
    recent = np.atleast_2d(np.asarray(prompt, np.int32))[:, -model.context :]
    if len(recent) not in (1, sample.count):
        raise UserError(f"give one prompt, or one for each of the {sample.count} samples")
    check_ids(recent, model)
    model = pinned(model)
    if uniforms is not None and np.shape(uniforms) != (sample.count, sample.length):
        raise UserError(f"uniforms must have the shape {(sample.count, sample.length)}")
    writer = Writer(
        layered(params, model), model, recent, sample, end, seed, uniforms, stop, numbers
    )
    within = min(sample.length, model.context - recent.shape[1] + 1)
    if can_cache(writer.params, model):
        writer.cached(within)
    else:
        writer.uncached(0, within)
    writer.uncached(within, sample.length)
    used = writer.lengths.max(initial=0)
    return Generated(writer.tokens[:used].T, writer.probabilities[:used].T, writer.lengths)


def layered(params: Params, model: Model) -> Params:
    """On a CPU, the layers of a large model are views of their stack, where a copy takes long."""
    leaves = jax.tree.leaves(params)
    if machine.platform() != "cpu" or sum(leaf.size for leaf in leaves) <= SMALL_MODEL:
        return Program(by_layer)(params, layers=model.layers)
    stack = jax.tree.map(np.asarray, params["blocks"])
    blocks = [jax.tree.map(itemgetter(depth), stack) for depth in range(model.layers)]
    return jax.device_put(params | {"blocks": blocks})


def can_cache(params: Params, model: Model) -> bool:
    if not BLOCKS.takes(model.block, "cache"):
        return False
    has_plugins = any(isinstance(name, Pinned) for _, name in model_parts(model))
    return not has_plugins or bool(Program(cache_is_exact, Tuning())(params, model))


def round_up(n: int, bits: int = 1) -> int:
    """The next number with only so many significant bits: few shapes, little waste."""
    shift = max(int(n).bit_length() - bits, 0)
    return -(-n >> shift) << shift


def padded(length: int) -> int:
    """For a pass over a prompt. A long one takes more time than compiling for a closer fit."""
    return round_up(length, bits=3 if length > LONG_PROMPT else 1)


def groups(rows: NDArray, most: int, work: int) -> NDArray:
    """Row numbers in groups of one size, for rows of so much `work`. The last is filled with -1."""
    least = FREE_ROWS if FREE_ROWS * work <= FREE_WORK else 1
    size = least if least > 1 and len(rows) <= 8 * least else round_up(len(rows), bits=3)
    size = max(min(size, most), 1)
    return np.append(rows, np.full(-len(rows) % size, -1)).reshape(-1, size)


def write_each(write: Callable[[NDArray, bool], None], batches: NDArray, together: bool) -> None:
    """Write each group of rows; if `together`, on a thread for each core."""
    if together and len(batches) > 1:
        with ThreadPoolExecutor(core_count()) as pool:
            list(pool.map(lambda rows: write(rows, len(batches) >= core_count()), batches))
    else:
        for rows in batches:
            write(rows, False)


class Writer:
    """The growing output. Time is the first axis, so that lengths never reached take no memory."""

    def __init__(
        self,
        params: Params,
        model: Model,
        prompt: NDArray,
        sample: Sample,
        end: int | Sequence[int] | None,
        seed: int,
        uniforms: ArrayLike | None,
        stop: Callable[[NDArray, int], int | None] | None,
        numbers: NDArray | None,
    ) -> None:
        self.params, self.model, self.prompt = params, model, prompt
        self.parameters = sum(leaf.size for leaf in jax.tree.leaves(params))
        self.picking = Picking.of(sample, model.vocab_size)
        self.ends = np.array(-1 if end is None or not np.size(end) else end, np.int32, ndmin=1)
        self.seed, self.stop, self.numbers = seed, stop, numbers
        self.uniforms = None if uniforms is None else np.asarray(uniforms, np.float32)
        self.tokens = np.zeros((sample.length, sample.count), np.int32)
        self.probabilities = np.zeros((sample.length, sample.count), np.float32)
        self.lengths = np.zeros(sample.count, np.int64)
        self.done = np.zeros(sample.count, bool)

    def cached(self, length: int) -> None:
        rows, known = np.arange(len(self.done)), self.prompt.shape[1] - 1
        span = min(self.model.context, max(64, round_up(known + length)))
        if self.ends[0] >= 0 and len(rows) > 16 * MAX_ROWS:
            # A group runs until its longest row ends. It is cheaper to stop at a usual length,
            # and to write the few longer rows again with the same draws.
            self.write_groups(rows[:MAX_ROWS], length, span)
            usual = round_up(int(np.quantile(self.lengths[:MAX_ROWS], 0.8)), bits=2)
            if 2 * usual <= length:
                self.write_groups(rows[MAX_ROWS:], usual, known + usual)
            rows = np.flatnonzero(~self.done)
            self.lengths[rows] = 0
        self.write_groups(rows, length, span)

    def write_groups(self, chosen: NDArray, length: int, span: int) -> None:
        model, known = self.model, self.prompt.shape[1] - 1
        shared = len(self.prompt) == 1
        # A small model pads its prompts generously, so that one program serves most lengths.
        lone, each = (64, 16) if self.parameters <= SMALL_MODEL else (16, 8)
        least = lone if shared else each
        size = min(span, max(least, padded(known)))
        heads = np.zeros((len(self.prompt), size), np.int32)
        heads[:, :known] = self.prompt[:, :-1]

        tokens = USUAL_CALLS * max(len(self.done), FREE_ROWS) * span
        effort: Length = "brief" if length_of(self.parameters, tokens) == "brief" else "long"

        def write(rows: NDArray, busy: bool) -> None:
            tuning = Tuning.of(model, self.parameters, len(rows), busy).for_length(effort)
            advance = Program(write_cached, tuning, donated=(2,))
            head = None if not known else heads if shared else heads[rows]
            caches = Program(prefill, Tuning())(self.params, model, head, rows=len(rows), span=span)
            for at in range(0, length, CHUNK):
                request = self.request(rows, at, length)
                if request.done.all():
                    break
                position = np.int32(known + at)
                written, caches = advance(
                    weights, model, caches, position, request, transposed=transposed
                )
                self.take(rows, at, request.steps, written)

        most = min(
            MAX_ROWS, CACHE_NUMBERS // (2 * model.layers * model.kv_heads * model.head_size * span)
        )
        if not shared:
            most = min(most, PREFILL_WEIGHTS // (model.heads * size * span))
        batches = groups(chosen, most, self.parameters)
        transposed = few_rows.is_worthwhile(self.parameters, batches.shape[1], length)
        weights = Program(few_rows.transposed)(self.params) if transposed else self.params
        write_each(write, batches, together=len(batches) >= 16 and most == MAX_ROWS)

    def uncached(self, first: int, length: int) -> None:
        context = self.model.context
        work = self.parameters * context
        together = (
            machine.platform() == "cpu"
            and FREE_ROWS * work > FREE_WORK
            and self.parameters <= SMALL_MODEL
        )

        def write(at: int, rows: NDArray, busy: bool) -> None:
            tuning = Tuning.of(self.model, self.parameters, len(rows) * context, busy)
            window = self.history(rows, at, context + 1)[:, :-1]
            known = np.int32(window.shape[1]) if window.shape[1] < context else None
            width = min(context, max(LONG_PROMPT, padded(window.shape[1] + CHUNK)))
            window = np.pad(window, ((0, 0), (0, width - window.shape[1])))
            request, advance = self.request(rows, at, length), Program(write_uncached, tuning)
            self.take(
                rows, at, request.steps, advance(self.params, self.model, window, known, request)
            )

        for at in range(first, length, CHUNK):
            if not len(rows := np.flatnonzero(~self.done)):
                break
            most = SLIDING_TOKENS // context
            if together:
                most = min(most, round_up(-(-len(rows) // core_count()), bits=3))
            write_each(functools.partial(write, at), groups(rows, most, work), together)

    def history(self, rows: NDArray, at: int, count: int) -> NDArray:
        """The last `count` tokens [B, count] of prompt and output, before output number `at`."""
        own = self.tokens[max(at - count, 0) : at, rows].T
        prompt = self.prompt[:, -count:].take(rows, axis=0, mode="clip")
        return np.concatenate([prompt, own], axis=1)[:, -count:]

    def request(self, rows: NDArray, at: int, until: int) -> Request:
        steps = np.int32(min(CHUNK, until - at))
        times, uniforms = at + np.arange(steps)[:, None], np.zeros((CHUNK, len(rows)), np.float32)
        if self.uniforms is None:
            numbers = rows if self.numbers is None else self.numbers[rows]
            uniforms[:steps] = random_uniform(self.seed, "sample", numbers[None] * 2**32 + times)
        else:
            uniforms[:steps] = self.uniforms[rows[None], times]
        last, done = self.history(rows, at, 1)[:, 0], self.done[rows] | (rows < 0)
        return Request(last, done, uniforms, steps, self.ends, self.picking)

    def take(self, rows: NDArray, at: int, steps: np.int32, written: Written) -> None:
        live = ~self.done[rows] & (rows >= 0)
        rows = rows[live]
        tokens, probabilities = (np.asarray(part)[:steps, live] for part in written)
        if np.isnan(probabilities[tokens >= 0]).any():
            raise UserError("the model's output is not finite; train it with a lower optim.lr")
        self.tokens[at : at + steps, rows] = np.maximum(tokens, 0)
        self.probabilities[at : at + steps, rows] = probabilities
        self.lengths[rows] += (tokens >= 0).sum(axis=0)
        self.done[rows] = (tokens[..., None] == self.ends).any(axis=(0, 2))
        if self.stop:
            for row in rows:
                if length := self.stop(self.tokens[: self.lengths[row], row], at):
                    self.lengths[row], self.done[row] = length, True
