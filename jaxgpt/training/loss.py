"""The objective: a loss for each position, summed over those that are scored."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgpt.config import Model
from jaxgpt.data.packing import Batch
from jaxgpt.model.gpt import check_ids, forward, known_ids, unembed
from jaxgpt.model.layers import Extras, View, causal_view
from jaxgpt.model.specs import Params
from jaxgpt.parts import Registry, pinned


def cross_entropy(logits: Array, targets: Array) -> Array:
    """Logits [..., V] and targets [...] -> nats [...]."""
    logits -= lax.stop_gradient(logits.max(-1, keepdims=True))
    chosen = jnp.where(jax.nn.one_hot(targets, logits.shape[-1], dtype=bool), logits, 0)
    return jnp.log(jnp.exp(logits).sum(-1)) - chosen.sum(-1)


LOSSES = Registry("train.loss", cross_entropy=cross_entropy)


class Objective(NamedTuple):
    """Which loss to compute, and how."""

    loss: str = "cross_entropy"
    dtype: str = "float32"
    remat: bool = False
    max_logits: int = 2**24
    """More than these are made for a few positions at a time, and again for the gradient."""


class Loss(NamedTuple):
    """Sums over the scored tokens. Sums add up across batches; means of padded batches do not."""

    prediction: Array
    extra: Array
    """The terms that blocks and MLPs add."""
    tokens: Array
    extras: Extras
    view: View


def total_loss(
    params: Params,
    batch: Batch,
    model: Model,
    objective: Objective = Objective(),  # noqa: B008
    rngs: Array | None = None,
) -> Loss:
    """Of a batch [B, T], in which a negative target is not scored."""
    (B, T), scored = batch.inputs.shape, batch.targets >= 0
    # A pass of nothing but padding looks full to the blocks, which may divide by its tokens.
    view = causal_view(T, batch.segments)._replace(scored=scored | ~scored.any(), rngs=rngs)

    def summed(params: Params, x: Array, targets: Array) -> Array:
        logits = unembed(params, x, model)
        losses = LOSSES.apply(objective.loss, model, logits, jnp.maximum(targets, 0))
        return jnp.where(targets >= 0, losses, 0).sum()

    def readout(params: Params, x: Array, model: Model) -> Array:
        needed = min(B * T * model.vocab_size / objective.max_logits, T)
        parts = next(n for n in range(1, T + 1) if n >= needed and T % n == 0)
        if parts == 1:
            return summed(params, x, batch.targets)
        cut = [a.reshape(B, parts, -1, *a.shape[2:]).swapaxes(0, 1) for a in (x, batch.targets)]
        return lax.map(jax.checkpoint(lambda part: summed(params, *part)), cut).sum()

    dtype, remat = objective.dtype, objective.remat
    prediction, extras, _ = forward(
        params, batch.inputs, view, model, readout=readout, dtype=dtype, remat=remat
    )
    # Each layer's term is a mean over tokens, or has a value for each position.
    terms = extras["loss"].astype(jnp.float32).sum(0) if "loss" in extras else None
    extra = jnp.float32(0) if terms is None else jnp.where(scored, terms, 0).sum()
    return Loss(prediction, extra, scored.sum(dtype=jnp.float32), extras, view)


def checked_rows(batch: Batch, model: Model) -> Batch:
    """A caller's batch [..., T] as arrays [B, T], with its ids checked."""
    check_ids(batch.inputs, model)
    check_ids(batch.targets, model, ignored=True)
    batch = Batch(*(None if part is None else jnp.asarray(part, jnp.int32) for part in batch))
    chex.assert_equal_shape(jax.tree.leaves(batch))
    return jax.tree.map(lambda part: part.reshape(-1, part.shape[-1]), batch)


def unless_unknown(loss: Array, batch: Batch, model: Model) -> Array:
    """NaN for ids outside the vocabulary, which cannot be refused under jit."""
    known = known_ids(batch.inputs, model) & (batch.targets < model.vocab_size).all()
    return jnp.where(known, loss, jnp.nan)


def gpt_loss(params: Params, batch: Batch, model: Model, *, key: Array | None = None) -> Array:
    """Cross-entropy in nats per scored token; 0 with none. A `key` turns dropout on."""
    batch = checked_rows(batch, model)
    rngs = None if key is None else jax.random.split(key, len(batch.inputs))
    loss = total_loss(jax.tree.map(jnp.asarray, params), batch, pinned(model), rngs=rngs)
    return unless_unknown(loss.prediction, batch, model) / jnp.maximum(loss.tokens, 1)
