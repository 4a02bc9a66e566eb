"""Cross-entropy over the real tokens of a batch."""

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxgpt.config import Model
from jaxgpt.data.packing import PADDING, Batch
from jaxgpt.model.attention import causal_view
from jaxgpt.model.backends import most_logits, row_max
from jaxgpt.model.gpt import check_tokens, features, unembed
from jaxgpt.model.specs import Params


def total_loss(
    params: Params,
    batch: Batch,
    model: Model,
    keys: Array | None = None,
    dtype: DTypeLike = jnp.float32,
    remat: bool = False,
) -> Array:
    """The sum in nats over a batch [B, T]. Sums can be added up; means of padded batches cannot."""
    rows, length = batch.inputs.shape
    view = causal_view(length, batch.segments)
    x, _ = features(params, batch.inputs, view, model, keys, dtype, remat)

    def summed(part: tuple[Array, Array]) -> Array:
        x, targets = part
        logits = unembed(params, x.reshape(-1, model.width), model)
        logits -= row_max(logits)
        targets = targets.ravel()
        chosen = jnp.where(targets[:, None] == jnp.arange(model.vocab_size)[None], logits, 0)
        # Not through log_softmax, whose gradient takes two more passes over the logits.
        normaliser = jnp.log(jnp.exp(logits).sum(-1))
        return jnp.where(targets == PADDING, 0, normaliser).sum() - chosen.sum()

    needed = min(rows * length * model.vocab_size / most_logits(), length)
    parts = next(n for n in range(1, length + 1) if n >= needed and length % n == 0)
    if parts == 1:
        return summed((x, batch.targets))
    # With a large vocabulary, logits exist for a few positions at a time and are made again for
    # the gradient.
    cut = jax.tree.map(
        lambda a: a.reshape(rows, parts, -1, *a.shape[2:]).swapaxes(0, 1), (x, batch.targets)
    )
    return jax.lax.map(jax.checkpoint(summed), cut).sum()


def count_targets(batch: Batch) -> Array:
    return (batch.targets >= 0).sum(dtype=jnp.float32)


def checked_rows(batch: Batch, model: Model) -> Batch:
    """A caller's batch [..., T] as arrays [B, T], with its ids checked."""
    check_tokens(batch.inputs, model)
    check_tokens(batch.targets, model, lowest=PADDING)
    batch = Batch(*(None if part is None else jnp.asarray(part) for part in batch))
    chex.assert_equal_shape(jax.tree.leaves(batch))
    return jax.tree.map(lambda part: part.reshape(-1, part.shape[-1]), batch)


def gpt_loss(params: Params, batch: Batch, model: Model, *, key: Array | None = None) -> Array:
    """The mean loss in nats per real token. A `key` turns dropout on."""
    batch = checked_rows(batch, model)
    keys = jax.random.split(key, len(batch.inputs)) if key is not None and model.dropout else None
    return total_loss(jax.tree.map(jnp.asarray, params), batch, model, keys) / count_targets(batch)
