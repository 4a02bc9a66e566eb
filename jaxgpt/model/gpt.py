"""The forward pass, which training, cached decoding and inspection all share.

Axes: B batch, T time, S positions attended to, D width, H heads, K head size, V vocabulary.
"""

import functools
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxgpt.config import Model
from jaxgpt.errors import UserError
from jaxgpt.model.attention import View, attend, attention_weights, causal_view, rotate
from jaxgpt.model.backends import lookup, matmul, true_float32
from jaxgpt.model.layers import MLPS, linear, norm, rms_norm
from jaxgpt.model.specs import Params

# Unrolled layers run a quarter faster on a CPU; a scan keeps compile time flat with depth.
MOST_UNROLLED = 6
# muP scales scores by 1/K, not 1/sqrt(K). The two agree at this head size.
MUP_HEAD_SIZE = 16

Cache = tuple[Array, Array]
"""One layer's keys and values, each [B, H, S, K]."""


class Seen(NamedTuple):
    """What a layer's attention worked with."""

    queries: Array
    cache: Cache


def dropout(x: Array, keys: Array | None, site: int, model: Model) -> Array:
    """With a key for each row, a row's mask does not depend on how the batch is cut up."""
    if keys is None:
        return x
    keep = 1 - model.dropout

    def kept(key: Array) -> Array:
        return jax.random.bernoulli(jax.random.fold_in(key, site), keep, x.shape[1:])

    return jnp.where(jax.vmap(kept)(keys), x / keep, 0)


def self_attention(
    p: Params, x: Array, view: View, keys: Array | None, cache: Cache | None, model: Model
) -> tuple[Array, Seen]:
    """[B, T, D] -> [B, T, D]. With a cache, the new keys and values go in at their position."""
    B, T, D = x.shape
    qkv = jnp.split(linear(p["qkv"], x), 3, axis=-1)
    q, k, v = (part.reshape(B, T, model.heads, -1).swapaxes(1, 2) for part in qkv)
    if model.qk_norm:
        q, k = (rms_norm(part.astype(jnp.float32)).astype(x.dtype) for part in (q, k))
    if model.position == "rope":
        q, k = rotate(q, view.positions, model), rotate(k, view.positions, model)
    if model.mup:
        q *= (MUP_HEAD_SIZE / model.head_size) ** 0.5
    if cache is not None:
        k = lax.dynamic_update_slice_in_dim(cache[0], k, view.positions[0, 0], axis=2)
        v = lax.dynamic_update_slice_in_dim(cache[1], v, view.positions[0, 0], axis=2)
    if keys is None:
        mixed = attend(q, k, v, view, model)
    else:
        mixed = matmul(dropout(attention_weights(q, k, view.mask, model), keys, 0, model), v)
    return linear(p["project"], mixed.swapaxes(1, 2).reshape(B, T, D)), Seen(q, (k, v))


# Jitted so that it is traced and differentiated once, however many layers call it.
@functools.partial(jax.jit, static_argnames="model")
@true_float32
def block(
    p: Params, x: Array, view: View, keys: Array | None, cache: Cache | None, model: Model
) -> tuple[Array, Seen]:
    """[B, T, D] -> [B, T, D]: attention, then the MLP, each added to the residual stream."""
    y, seen = self_attention(p, norm(p["attention_norm"], x, model), view, keys, cache, model)
    x += dropout(y, keys, 1, model)
    y = MLPS[model.mlp].apply(p["mlp"], norm(p["mlp_norm"], x, model), model)
    return x + dropout(y, keys, 2, model), seen


def embed(params: Params, tokens: Array, view: View, model: Model) -> Array:
    """[B, T] -> [B, T, D]."""
    x = lookup(params["token"], tokens)
    if model.position == "learned":
        x += lookup(params["position"], view.positions)
    return norm(params["embedding_norm"], x, model) if model.embedding_norm else x


@true_float32
def unembed(params: Params, x: Array, model: Model) -> Array:
    """[..., D] -> float32 logits [..., V]."""
    if model.final_norm:
        x = norm(params["final_norm"], x, model)
    weight = params["token"].T if model.tied else params["output"]["weight"]
    logits = linear({"weight": weight.astype(x.dtype)}, x).astype(jnp.float32)
    if model.output_bias:
        logits += lax.broadcast_to_rank(params["output"]["bias"], logits.ndim)
    return logits / model.widening


def unstack(blocks: Params) -> list[Params]:
    """Each layer's own parameters."""
    leaves, tree = jax.tree.flatten(blocks)
    return [jax.tree.unflatten(tree, own) for own in zip(*map(jnp.unstack, leaves), strict=True)]


def features(
    params: Params,
    tokens: Array,
    view: View,
    model: Model,
    keys: Array | None = None,
    dtype: DTypeLike = jnp.float32,
    remat: bool = False,
) -> tuple[Array, Seen]:
    """[B, T] -> the last block's output [B, T, D], and what attention saw, stacked by layer."""

    def layer(x: Array, inputs: tuple[Params, Any]) -> tuple[Array, Seen]:
        p, depth = inputs
        own = None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, depth)
        return block(p, x, view, own, None, model)

    layer = jax.checkpoint(layer) if remat else layer
    x = dropout(embed(params, tokens, view, model), keys, model.layers, model).astype(dtype)
    blocks = jax.tree.map(lambda leaf: leaf.astype(dtype), params["blocks"])
    if model.layers > MOST_UNROLLED:
        return lax.scan(layer, x, (blocks, jnp.arange(model.layers)))
    seen = []
    for depth, p in enumerate(unstack(blocks)):
        x, layer_seen = layer(x, (p, depth))
        seen.append(layer_seen)
    return x, jax.tree.map(lambda *parts: jnp.stack(parts), *seen)


def gpt_apply(
    params: Params,
    tokens: ArrayLike,
    model: Model,
    *,
    segments: ArrayLike | None = None,
    key: Array | None = None,
) -> Array:
    """Token ids [..., T] -> logits for the next token [..., T, V].

    Tokens with equal `segments` form one document; attention and positions stay within it.
    A `key` turns dropout on.
    """
    check_tokens(tokens, model)
    shape = np.shape(tokens)
    rows = jnp.asarray(tokens).reshape(-1, shape[-1])
    if segments is not None:
        chex.assert_shape(jnp.asarray(segments), shape)
        segments = jnp.asarray(segments).reshape(rows.shape)
    keys = jax.random.split(key, len(rows)) if key is not None and model.dropout else None
    params = jax.tree.map(jnp.asarray, params)
    x, _ = features(params, rows, causal_view(shape[-1], segments), model, keys)
    return unembed(params, x, model).reshape(*shape, -1)


def check_tokens(tokens: Any, model: Model, lowest: int = 0) -> None:
    """JAX clamps an index that is out of range, which would give a wrong answer silently."""
    length = np.shape(tokens)[-1]
    if not 1 <= length <= model.context:
        raise UserError(
            f"the model takes 1 to {model.context} tokens (model.context), not {length}"
        )
    if not isinstance(tokens, jax.core.Tracer):
        ids = np.asarray(tokens)
        if (bad := ids[(ids < lowest) | (ids >= model.vocab_size)]).size:
            raise UserError(f"token id {bad[0]} is outside the vocabulary of {model.vocab_size}")
