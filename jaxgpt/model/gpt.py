"""The forward pass. Training, scoring, sampling and inspection all run `forward`.

Axes: L layers, B batch, T time, S positions attended to, D width, H heads, V vocabulary.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, overload

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxgpt.config import Model
from jaxgpt.errors import UserError
from jaxgpt.model.attention import (
    Cache,
    attention_spec,
    attention_weights,
    self_attention,
    share_heads,
)
from jaxgpt.model.layers import (
    Extras,
    View,
    causal_view,
    dropout,
    mlp,
    mlp_spec,
    norm,
    numpy_rules,
    with_extras,
)
from jaxgpt.model.specs import Params, norm_spec
from jaxgpt.parts import Part, Registry, pinned

# Deeper models are scanned, so that the program does not grow with depth.
MAX_UNROLLED = 6


def block_spec(model: Model, mixer: Params | None = None) -> Params:
    """The specs of another `mixer` take the place of attention's."""
    norms = {"attention_norm": norm_spec(model), "mlp_norm": norm_spec(model)}
    return norms | (attention_spec(model) if mixer is None else mixer) | {"mlp": mlp_spec(model)}


def transformer_block(
    p: Params,
    x: Array,
    view: View,
    model: Model,
    cache: Cache | None = None,
    mixer: Callable[..., tuple[Array, Extras]] = self_attention,
    tail: int = 0,
) -> tuple[Array, Extras]:
    """[B, T, D] -> [B, T, D]: attention, then the MLP, each added to the residual stream.

    With a `tail`, it computes the output of only so many last positions.
    """
    whole, view = view, view.tail(tail)

    def normed(place: str, name: str, x: Array) -> Array:
        return norm(p[name], x, model) if model.norm_place == place else x

    asking = view if mixer is self_attention else whole  # Another mixer need not know of tails.
    y, attended = mixer(p, normed("pre", "attention_norm", x), asking, model, cache)
    x = normed("post", "attention_norm", x[:, -tail:] + dropout(y[:, -tail:], view, 1, model))
    y, extras = mlp(p["mlp"], normed("pre", "mlp_norm", x), view, model)
    x = normed("post", "mlp_norm", x + dropout(y, view, 2, model))
    return x, attended | extras


BLOCKS = Registry("model.block", transformer=Part(transformer_block, block_spec))


def embed(params: Params, tokens: Array, view: View, model: Model) -> Array:
    """[B, T] -> [B, T, D]."""
    x = params["token"][tokens]
    if model.position == "learned":
        x += params["position"][view.positions]
    if model.embedding_norm:
        x = norm(params["embedding_norm"], x, model)
    return dropout(x, view, model.layers, model)


def unembed(params: Params, x: Array, model: Model) -> Array:
    """[..., D] -> float32 logits [..., V]."""
    if model.final_norm:
        x = norm(params["final_norm"], x, model)
    weight = params["token"].T if model.tied else params["output"]["weight"]
    logits = (x @ weight.astype(x.dtype)).astype(jnp.float32)
    if model.output_bias:
        logits += params["output"]["bias"]
    logits, cap = logits / model.widening, model.logit_softcap
    return cap * jnp.tanh(logits / cap) if cap else logits


class Forward(NamedTuple):
    output: Any
    """The logits, or what `readout` has made of them."""
    extras: Extras
    """What the blocks gave, and `residual`, their outputs; with a leading axis of layers."""
    caches: list[Cache]


@numpy_rules
def forward(
    params: Params,
    tokens: Array,
    view: View,
    model: Model,
    *,
    readout: Callable[[Params, Array, Model], object] = unembed,
    caches: list[Cache] | None = None,
    dtype: DTypeLike = jnp.float32,
    remat: bool = False,
    tail: int = 0,
) -> Forward:
    """Tokens [B, T] -> logits [B, T, V], or [B, tail, V] for a `tail` of last positions.

    A caller that cannot afford all logits at once gives a `readout` that calls `unembed` on some.
    """
    x = embed(params, tokens, view, model).astype(dtype)
    blocks = jax.tree.map(lambda leaf: leaf.astype(dtype), params["blocks"])

    def step(x: Array, inputs: tuple[Params, Any], tail: int) -> tuple[Array, Extras]:
        p, depth = inputs
        rngs = view.rngs
        rngs = None if rngs is None else jax.vmap(jax.random.fold_in, (0, None))(rngs, depth)
        return layer(p, x, view._replace(rngs=rngs), model, caches and caches[depth], tail)

    step = jax.checkpoint(step, static_argnums=2) if remat else step
    if model.layers > MAX_UNROLLED and not isinstance(blocks, list):
        depths = jnp.arange(model.layers)
        x, extras = lax.scan(lambda x, inputs: step(x, inputs, 0), x, (blocks, depths))
    else:
        blocks = blocks if isinstance(blocks, list) else unstack(blocks, model.layers)
        layers = []
        for depth, p in enumerate(blocks):
            x, own = step(x, (p, depth), tail if depth == model.layers - 1 else 0)
            layers.append(own)
        caches = caches and [(own["keys"], own["values"]) for own in layers]
        extras = jax.tree.map(stack_layers, *layers)
    return Forward(readout(params, x[:, -tail:], model), extras, caches or [])


@functools.partial(jax.jit, static_argnames="tail")  # Traced once, however many layers call it.
def layer(
    p: Params, x: Array, view: View, model: Model, cache: Cache | None, tail: int
) -> tuple[Array, Extras]:
    result = BLOCKS.apply(model.block, model, p, x, view, model, cache=cache, tail=tail)
    x, extras = with_extras(result, x)
    return x, extras | {"residual": x}


def stack_layers(*parts: Array) -> Array:
    """The last layer's may be of a tail, and then gets zeros for the positions before it."""
    missing = [(whole - own, 0) for whole, own in zip(parts[0].shape, parts[-1].shape, strict=True)]
    return jnp.stack([*parts[:-1], jnp.pad(parts[-1], missing) if np.any(missing) else parts[-1]])


def unstack(blocks: Params, layers: int) -> list[Params]:
    """Each layer's own parameters."""
    leaves, tree = jax.tree.flatten(blocks)
    parts = list(map(jnp.unstack, leaves))
    return [jax.tree.unflatten(tree, [p[depth] for p in parts]) for depth in range(layers)]


@numpy_rules
def activations_of(extras: Extras, view: View, model: Model) -> Extras:
    """The extras, with the weights `attention` [L, B, H, T, S] of blocks that attend."""
    if "queries" not in extras:
        return extras
    weights = jax.vmap(lambda q, k: attention_weights(q, share_heads(k, model), view.mask, model))
    return {"attention": weights(extras["queries"], extras["keys"])} | extras


@overload
def gpt_apply(
    params: Params,
    tokens: ArrayLike,
    model: Model,
    *,
    segments: ArrayLike | None = None,
    key: Array | None = None,
    capture: Literal[False] = False,
) -> Array: ...
@overload
def gpt_apply(
    params: Params,
    tokens: ArrayLike,
    model: Model,
    *,
    segments: ArrayLike | None = None,
    key: Array | None = None,
    capture: Literal[True],
) -> tuple[Array, Extras]: ...
def gpt_apply(
    params: Params,
    tokens: ArrayLike,
    model: Model,
    *,
    segments: ArrayLike | None = None,
    key: Array | None = None,
    capture: bool = False,
) -> Array | tuple[Array, Extras]:
    """Token ids [..., T] -> logits for the next token [..., T, V].

    Tokens with equal `segments` form one document; attention and positions stay within it.
    A `key` turns dropout on. `capture` also gives each layer's activations, as [L, ..., T, D].
    """
    model, shape = pinned(model), np.shape(tokens)
    check_ids(tokens, model)
    rows = jnp.asarray(tokens).reshape(-1, shape[-1])
    if segments is not None:
        chex.assert_shape(jnp.asarray(segments), shape)
        segments = jnp.asarray(segments).reshape(rows.shape)
    rngs = None if key is None else jax.random.split(key, len(rows))
    view = causal_view(shape[-1], segments)._replace(rngs=rngs)
    logits, extras, _ = forward(jax.tree.map(jnp.asarray, params), rows, view, model)
    # Under jit an id cannot be refused, and JAX would clamp it in silence.
    logits = jnp.where(known_ids(rows, model), logits, jnp.nan).reshape(*shape, -1)
    if not capture:
        return logits
    return logits, {
        name: x.reshape(len(x), *shape[:-1], *x.shape[2:]) if x.ndim > 1 else x
        for name, x in activations_of(extras, view, model).items()
    }


def known_ids(ids: Array, model: Model) -> Array:
    return ((ids >= 0) & (ids < model.vocab_size)).all()


def check_ids(tokens: Any, model: Model, ignored: bool = False) -> None:
    """Refuse a caller's ids [..., T] that do not fit. Negative ones may be `ignored`."""
    length = np.shape(tokens)[-1]
    if not 1 <= length <= model.context:
        raise UserError(
            f"the model takes 1 to {model.context} tokens (model.context), not {length}"
        )
    if not isinstance(tokens, jax.core.Tracer):
        ids = np.asarray(tokens)
        if (bad := ids[((ids < 0) & (not ignored)) | (ids >= model.vocab_size)]).size:
            raise UserError(f"token id {bad[0]} is outside the vocabulary of {model.vocab_size}")
