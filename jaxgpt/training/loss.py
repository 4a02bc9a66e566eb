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


def precise_cross_entropy(logits: Array, targets: Array) -> Array:
    """The same, but right below 1e-7 too, where the other's gradient is rounding error."""
    is_target = jax.nn.one_hot(targets, logits.shape[-1], dtype=bool)
    others = jax.nn.logsumexp(jnp.where(is_target, -1e30, logits), -1)
    return jax.nn.softplus(others - jnp.where(is_target, logits, 0).sum(-1))


LOSSES = Registry(
    "train.loss", cross_entropy=cross_entropy, precise_cross_entropy=precise_cross_entropy
)


class Objective(NamedTuple):
    """Which loss to compute, and how."""

    loss: str = "cross_entropy"
    dtype: str = "float32"
    remat: bool = False
    max_logits: int = 2**24
    """More than these are made for a few positions at a time, and again for the gradient."""
    scores: tuple[str, ...] = ()
    """Which of `accuracy` and `exact_match` to count."""


class Loss(NamedTuple):
    """Sums over the scored tokens. Sums add up across batches; means of padded batches do not."""

    prediction: Array
    extra: Array
    """The terms that blocks and MLPs add."""
    tokens: Array
    counts: dict[str, Array]
    """Of right tokens, as `accuracy`; of right examples, as `exact_match`; and of `examples`."""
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
    (B, T), skipped = batch.targets.shape, batch.inputs.shape[1] - batch.targets.shape[1]
    scored = widened(batch).targets >= 0
    # A pass of nothing but padding looks full to the blocks, which may divide by its tokens.
    view = causal_view(skipped + T, batch.segments)
    view = view._replace(scored=scored | ~scored.any(), rngs=rngs)

    def judge(params: Params, x: Array, targets: Array) -> tuple[Array, Array | None]:
        logits = unembed(params, x, model)
        losses = LOSSES.apply(objective.loss, model, logits, jnp.maximum(targets, 0))
        right = logits.argmax(-1) == targets if objective.scores else None
        return jnp.where(targets >= 0, losses, 0).sum(), right

    def readout(params: Params, x: Array, model: Model) -> tuple[Array, Array | None]:
        needed = min(B * T * model.vocab_size / objective.max_logits, T)
        parts = next(n for n in range(1, T + 1) if n >= needed and T % n == 0)
        if parts == 1:
            return judge(params, x, batch.targets)
        cut = [a.reshape(B, parts, -1, *a.shape[2:]).swapaxes(0, 1) for a in (x, batch.targets)]
        losses, right = lax.map(jax.checkpoint(lambda part: judge(params, *part)), cut)
        return losses.sum(), None if right is None else right.swapaxes(0, 1).reshape(B, T)

    dtype, remat, tail = objective.dtype, objective.remat, T if skipped else 0
    (prediction, right), extras, _ = forward(
        params, batch.inputs, view, model, readout=readout, dtype=dtype, remat=remat, tail=tail
    )
    scored, counts, extra = scored[:, -T:], {}, jnp.float32(0)
    if "loss" in extras:  # Each layer's term is a mean over tokens, or has a value for each.
        terms = extras["loss"].astype(jnp.float32).sum(0)
        extra = jnp.where(scored, terms[:, -T:] if terms.ndim else terms, 0).sum()
    if right is not None:
        counts = {"accuracy": right.sum(dtype=jnp.float32)}
        if "exact_match" in objective.scores:
            counts |= exact_matches(right, scored, view.mask[:, 0, -T:, -T:])
    return Loss(prediction, extra, scored.sum(dtype=jnp.float32), counts, extras, view)


def widened(batch: Batch) -> Batch:
    """With a target, or padding, for every position."""
    skipped = batch.inputs.shape[1] - batch.targets.shape[1]
    return batch._replace(
        targets=jnp.pad(batch.targets, [(0, 0), (skipped, 0)], constant_values=-1)
    )


def exact_matches(right: Array, scored: Array, mask: Array) -> dict[str, Array]:
    """Greedy decoding gives an answer just if each token is the likeliest after those before."""
    spoilt = (mask & (scored & ~right)[:, None]).any(-1)
    closing = scored & ((mask & scored[..., None]).sum(-2) == 1)  # No later answer token sees it.
    counts = {"exact_match": closing & ~spoilt, "examples": closing}
    return {name: x.sum(dtype=jnp.float32) for name, x in counts.items()}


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
