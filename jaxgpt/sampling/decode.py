"""The compiled loops that write tokens: with a cache where that is exact, else by full passes.

Here `params["blocks"]` is a list of layers: slicing a stack would copy every weight per token.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from numpy.typing import NDArray

from jaxgpt.accel.attention import is_softmax
from jaxgpt.accel.kernels import accelerated, wrapped
from jaxgpt.config import Model
from jaxgpt.model.attention import ATTENTIONS, Cache
from jaxgpt.model.gpt import forward, unembed, unstack
from jaxgpt.model.layers import View, causal_view, numpy_rules
from jaxgpt.model.specs import Params
from jaxgpt.sampling.few_rows import on_transposed
from jaxgpt.sampling.pick import Picking, distribution, pick

TRIAL_SPAN = 64


class Request(NamedTuple):
    """Up to `steps` more tokens for each row that is not `done`."""

    last: NDArray
    done: NDArray
    uniforms: NDArray
    """[at least steps, B]."""
    steps: np.int32
    ends: NDArray
    """The tokens that finish a row; -1 for none."""
    picking: Picking


Written = tuple[Array, Array]
"""Tokens, -1 once a row is finished, and their probabilities, shaped like the uniforms."""
Memory = TypeVar("Memory")


def by_layer(params: Params, *, layers: int) -> Params:
    return params | {"blocks": unstack(params["blocks"], layers)}


def logits_at(index: ArrayLike) -> Callable[[Params, Array, Model], Array]:
    """A readout [B, T, D] -> [B, V]."""
    return lambda params, x, model: unembed(params, x[:, index], model)


def write(
    advance: Callable[[Memory, Array, Array], tuple[Array, Memory]],
    memory: Memory,
    request: Request,
) -> tuple[Written, Memory]:
    """Feed each token to `advance`, which gives logits and its new memory, and pick the next."""

    def unfinished(carry: tuple) -> Array:
        i, _, done, *_ = carry
        return (i < request.steps) & ~done.all()

    def one_token(carry: tuple) -> tuple:
        i, last, done, memory, (tokens, probs) = carry
        logits, memory = advance(memory, last, i)
        token, prob = pick(distribution(logits, request.picking), request.uniforms[i])
        written = tokens.at[i].set(jnp.where(done, -1, token)), probs.at[i].set(prob)
        ended = (token[:, None] == request.ends[None]).any(-1)
        return i + 1, token.astype(last.dtype), done | ended, memory, written

    empty = jnp.full(request.uniforms.shape, -1, jnp.int32), jnp.zeros_like(request.uniforms)
    start = (jnp.int32(0), request.last, request.done, memory, empty)
    *_, memory, written = lax.while_loop(unfinished, one_token, start)
    return written, memory


def prefill(
    params: Params, model: Model, prompt: Array | None, *, rows: int, span: int
) -> list[Cache]:
    """Caches of `span` positions for `rows` rows that begin with `prompt` [1 or rows, T]."""
    given, length = (1, 0) if prompt is None else prompt.shape
    empty = jnp.zeros((given, model.kv_heads, length, model.head_size), jnp.float32)
    caches = [(empty, empty)] * model.layers
    if prompt is not None:
        model = accelerated(model, length, packed=False)
        caches = forward(params, prompt, causal_view(length), model, caches=caches).caches
    room = [(0, 0), (0, 0), (0, span - length), (0, 0)]
    return jax.tree.map(lambda cache: jnp.pad(cache, room).repeat(rows // given, axis=0), caches)


@numpy_rules
def grouped(model: Model) -> Model:
    """The same model, but heads that share keys and values read them once, not a copy each."""
    part, group = ATTENTIONS[model.attention], model.heads // model.kv_heads
    # Another rule may treat each head in its own way.
    if group == 1 or part.options or not is_softmax(part.apply, (model.heads, 8, model.head_size)):
        return model

    def in_groups(apply: Callable[..., Array], q: Array, k: Array, v: Array, mask: Array) -> Array:
        queries, k, v = (x.reshape(len(x), -1, group, *x.shape[2:]) for x in (q, k, v))
        # Taking the first of the copies lets XLA drop the copying.
        # The barrier keeps it from copying a cache of one row to update it.
        k, v = lax.optimization_barrier((k[:, :, 0], v[:, :, 0]))
        each = jax.vmap(apply, (2, None, None, None), 2)
        return each(queries, k, v, mask).reshape(q.shape)

    return wrapped(model, "attention", f"groups of {group}", in_groups)


def next_logits(
    params: Params, model: Model, caches: list[Cache], last: Array, position: Array
) -> tuple[Array, list[Cache]]:
    """Tokens `last` [B] stand at `position`, and the caches hold all that comes before them."""
    mask = jnp.arange(caches[0][0].shape[2]) <= position
    view = View(position.reshape(1, 1), mask.reshape(1, 1, 1, -1))
    result = forward(params, last[:, None], view, model, readout=logits_at(-1), caches=caches)
    return result.output, result.caches


def cache_is_exact(params: Params, model: Model) -> Array:
    """By trial: a plugin may read earlier tokens in ways that keys and values do not hold."""
    span = min(model.context, TRIAL_SPAN)
    known = max(span - 2, span // 2)  # Where it can, the cache keeps an empty place.
    tokens = jnp.arange(known + 1)[None] % model.vocab_size
    caches = prefill(params, model, tokens[:, :-1] if known else None, rows=1, span=span)
    cached, _ = next_logits(params, model, caches, tokens[:, -1], jnp.int32(known))
    full = forward(params, tokens, causal_view(known + 1), model, readout=logits_at(-1)).output
    return jnp.abs(cached - full).max() <= 1e-4 * jnp.abs(full).max()


def write_cached(
    params: Params,
    model: Model,
    caches: list[Cache],
    position: Array,
    request: Request,
    *,
    transposed: bool = False,
) -> tuple[Written, list[Cache]]:
    """`request.last` stands at `position`. For `transposed` weights, see `few_rows.py`."""
    model = grouped(model)
    step = functools.partial(on_transposed, next_logits) if transposed else next_logits

    def advance(caches: list[Cache], last: Array, i: Array) -> tuple[Array, list[Cache]]:
        return step(params, model, caches, last, position + i)

    return write(advance, caches, request)


def write_uncached(
    params: Params, model: Model, window: Array, known: Array | None, request: Request
) -> Written:
    """A full pass for each token. Once the window slides, no cache would be exact.

    `window` [B, T] begins with the `known` tokens before `request.last`; None if they fill it.
    """
    length = window.shape[1]
    model, view = accelerated(model, length, packed=False), causal_view(length)

    def advance(window: Array, last: Array, i: Array) -> tuple[Array, Array]:
        if known is None:
            window = jnp.concatenate([window[:, 1:], last[:, None]], axis=1)
        else:
            window = window.at[:, known + i].set(last)
        at = -1 if known is None else known + i
        return forward(params, window, view, model, readout=logits_at(at)).output, window

    return write(advance, window, request)[0]
