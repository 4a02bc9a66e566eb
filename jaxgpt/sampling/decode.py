"""The compiled loops that write tokens: with a cache within the context, sliding beyond it.

Here `params["blocks"]` is a list of layers: slicing a stack would copy every weight per token.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgpt.config import Model
from jaxgpt.model.attention import View, causal_view
from jaxgpt.model.gpt import Cache, block, embed, unembed, unstack
from jaxgpt.model.programs import program
from jaxgpt.model.specs import Params
from jaxgpt.sampling.pick import Picking, distribution, pick


class Request(NamedTuple):
    """Up to `steps` more tokens for each row that is not `done`."""

    last: Any
    done: Any
    uniforms: Any
    """[at least steps, B]."""
    steps: Any
    end: Any
    """The token that finishes a row; -1 for none."""
    picking: Picking


Written = tuple[Array, Array]
"""Tokens, -1 once a row is finished, and their probabilities, shaped like the uniforms."""


@jax.jit
def by_layer(params: Params) -> Params:
    return params | {"blocks": unstack(params["blocks"])}


def forward(
    params: Params, tokens: Array, view: View, caches: list[Any], model: Model
) -> tuple[Array, list[Cache]]:
    """[B, T] -> logits after the last token [B, V], and each layer's cache."""
    x, filled = embed(params, tokens, view, model), []
    for p, cache in zip(params["blocks"], caches, strict=True):
        x, seen = block(p, x, view, None, cache, model)
        filled.append(seen.cache)
    return unembed(params, x[:, -1], model), filled


def write(
    advance: Callable[[Any, Array, Array], tuple[Array, Any]], memory: Any, request: Request
) -> tuple[Written, Any]:
    """Feed each token to `advance`, which gives logits and its new memory, and pick the next."""

    def unfinished(carry: Any) -> Array:
        i, _, done, *_ = carry
        return (i < request.steps) & ~done.all()

    def one_token(carry: Any) -> Any:
        i, last, done, memory, (tokens, probs) = carry
        logits, memory = advance(memory, last, i)
        token, prob = pick(distribution(logits, request.picking), request.uniforms[i])
        written = tokens.at[i].set(jnp.where(done, -1, token)), probs.at[i].set(prob)
        return i + 1, token.astype(last.dtype), done | (token == request.end), memory, written

    blank = jnp.full(request.uniforms.shape, -1, jnp.int32), jnp.zeros_like(request.uniforms)
    start = (jnp.int32(0), request.last, request.done, memory, blank)
    *_, memory, written = lax.while_loop(unfinished, one_token, start)
    return written, memory


@functools.partial(jax.jit, static_argnames=("rows", "span", "model"))
def prefill(
    params: Params, prompt: Array | None, rows: int, span: int, model: Model
) -> list[Cache]:
    """Caches of `span` positions for `rows` rows that all begin with `prompt` [1, T]."""
    empty = jnp.zeros((1, model.heads, span, model.head_size), jnp.float32)
    caches = [(empty, empty)] * model.layers
    if prompt is not None:
        length = prompt.shape[1]
        view = View(jnp.arange(length)[None], jnp.tri(length, span, dtype=bool)[None, None])
        _, caches = forward(params, prompt, view, caches, model)
    return jax.tree.map(lambda cache: jnp.repeat(cache, rows, axis=0), caches)


@program(static_argnames="model", donate_argnames="caches")
def write_cached(
    params: Params, caches: list[Cache], position: Array, request: Request, model: Model
) -> tuple[Written, list[Cache]]:
    """`request.last` stands at `position`, and the caches hold all that comes before it."""
    span = caches[0][0].shape[2]

    def advance(caches: list[Cache], last: Array, i: Array) -> tuple[Array, list[Cache]]:
        mask = jnp.arange(span) <= position + i
        view = View((position + i).reshape(1, 1), mask.reshape(1, 1, 1, span))
        return forward(params, last[:, None], view, caches, model)

    return write(advance, caches, request)


@program(static_argnames="model")
def write_sliding(params: Params, window: Array, request: Request, model: Model) -> Written:
    """`window` [B, context] holds the tokens before `request.last`.

    Once the window slides, every position has another past, so no cache would be exact.
    """

    def advance(window: Array, last: Array, i: Array) -> tuple[Array, Array]:
        window = jnp.concatenate([window[:, 1:], last[:, None]], axis=1)
        view = causal_view(model.context)
        return forward(params, window, view, [None] * model.layers, model)[0], window

    return write(advance, window, request)[0]
