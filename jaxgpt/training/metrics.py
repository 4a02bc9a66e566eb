"""What a step records."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxgpt.config import Model
from jaxgpt.model.attention import share_heads
from jaxgpt.model.layers import Extras
from jaxgpt.model.specs import Params
from jaxgpt.parts import Part, Registry


class Metrics(dict[str, Array]):
    """A step's scalars by name: `loss`, `lr`, `tokens`, and whatever else is logged."""

    def __getattr__(self, name: str) -> Array:
        if name not in self:
            raise AttributeError(name)
        return self[name]


jax.tree_util.register_pytree_node(
    Metrics,
    lambda metrics: (list(metrics.values()), tuple(metrics)),  # type: ignore[arg-type, return-value]
    lambda names, values: Metrics(zip(names, values, strict=True)),
)


class Step(NamedTuple):
    """What a metric can read. `params` are those before the update."""

    model: Model
    params: Params
    grads: Params
    """Of the mean loss, before clipping."""
    updates: Params
    """What is added to the parameters."""
    activations: Extras
    """As `gpt_apply` captures them, with the attention `mask` and `scored`, false on padding."""


def activation_rms(step: Step) -> Array:
    """Of the last block's output, averaged over tokens."""
    x, scored = step.activations["residual"][-1], step.activations["scored"]
    return jnp.sqrt(jnp.square(x.astype(jnp.float32)).mean(-1)).mean(where=scored)


def max_attention_logit(step: Step) -> Array:
    activations = step.activations
    if "queries" not in activations:
        return jnp.float32(jnp.nan)
    q, k = activations["queries"], share_heads(activations["keys"], step.model)
    visible = activations["mask"] & activations["scored"][:, None, :, None]
    return jnp.where(visible, q @ k.mT, -jnp.inf).max() * q.shape[-1] ** -0.5


METRICS = Registry(
    "train.log",
    grad_norm=lambda step: optax.tree.norm(step.grads),
    weight_norm=lambda step: optax.tree.norm(step.params),
    update_ratio=lambda step: optax.tree.norm(step.updates) / optax.tree.norm(step.params),
    activation_rms=Part(activation_rms, over_passes="mean"),
    max_attention_logit=Part(max_attention_logit, over_passes="max"),
)
