"""Linear layers, norms, activations, MLPs and dropout."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgpt.config import Model
from jaxgpt.model.specs import Params, linear_spec
from jaxgpt.parts import Part, Registry

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

Extras = dict[str, Array]
"""What a part gives beside its output: a term `loss`, scalars to log, and arrays to capture."""


class View(NamedTuple):
    """What each token of a batch [B, T] knows about its place. B may be 1 for all rows alike."""

    positions: Array
    """[B, T], counted from the start of its document."""
    mask: Array
    """[B, 1, T, S], true where it may look: at itself and earlier tokens of its document."""
    scored: Array | None = None
    """[B, T], false on padding. None if there is none."""
    rngs: Array | None = None
    """[B]: a key for each row's dropout. None turns dropout off."""

    def tail(self, length: int) -> "View":
        """When only so many last tokens look around, or all for 0. `positions` stays whole."""
        scored = None if self.scored is None else self.scored[:, -length:]
        return self._replace(mask=self.mask[:, :, -length:], scored=scored)


def causal_view(length: int, segments: Array | None = None) -> View:
    """Tokens with equal `segments` [B, T] form one document."""
    mask = jnp.tri(length, dtype=bool)[None]
    if segments is None:
        return View(jnp.arange(length)[None], mask[:, None])
    mask &= segments[:, :, None] == segments[:, None, :]
    return View(mask.sum(-1) - 1, mask[:, None])


def numpy_rules(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Inside, arrays broadcast, and a float32 product does not round its factors first."""

    @functools.wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        precision = jax.config.values["jax_default_matmul_precision"] or "float32"
        with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision(precision):
            return function(*args, **kwargs)

    return wrapped


def linear(p: Params, x: Array) -> Array:
    """[..., in] -> [..., out]."""
    return x @ p["weight"] + p["bias"] if "bias" in p else x @ p["weight"]


def rms_norm(x: Array, norm_eps: float = 1e-5) -> Array:
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + norm_eps)


def layer_norm(x: Array, norm_eps: float = 1e-5) -> Array:
    return rms_norm(x - jnp.mean(x, -1, keepdims=True), norm_eps)


NORMS = Registry("model.norm", rms=rms_norm, layer=layer_norm, none=lambda x: x)


def norm(p: Params, x: Array, model: Model) -> Array:
    """[..., D] -> [..., D], computed in float32."""
    y = NORMS.apply(model.norm, model, x.astype(jnp.float32), norm_eps=model.norm_eps)
    if "gain" in p:
        y *= p["gain"]
    if "bias" in p:
        y += p["bias"]
    return y.astype(x.dtype)


def gelu(x: Array) -> Array:
    return 0.5 * x * (1 + lax.erf(x * 0.5**0.5))


def gated(activation: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """[..., 2F] -> [..., F]: one half opens and closes the other."""

    def apply(x: Array) -> Array:
        gate, value = jnp.split(x, 2, axis=-1)
        return activation(gate) * value

    return apply


ACTIVATIONS = Registry(
    "model.activation",
    relu=jax.nn.relu,
    relu2=lambda x: jnp.square(jax.nn.relu(x)),
    gelu=gelu,
    gelu_tanh=jax.nn.gelu,
    silu=jax.nn.silu,
    swiglu=gated(jax.nn.silu),
    geglu=gated(gelu),
)


def activation(x: Array, model: Model) -> Array:
    return ACTIVATIONS.apply(model.activation, model, x).astype(x.dtype)


def dense_specs(model: Model) -> Params:
    """The parameters of `dense`."""
    hidden = max(1, round(model.mlp_ratio * model.width))
    outputs = jax.eval_shape(activation, jax.ShapeDtypeStruct((1, 1, 2 * hidden), "float32"), model)
    inputs_per_unit = 2 * hidden // outputs.shape[-1]
    return {
        "up": linear_spec(model, model.width, inputs_per_unit * hidden, bias=model.mlp_bias),
        "down": linear_spec(model, hidden, model.width, bias=model.mlp_bias, last=True),
    }


def dense(p: Params, x: Array, model: Model) -> Array:
    """[..., D] -> [..., D]: the built-in MLP."""
    return linear(p["down"], activation(linear(p["up"], x), model))


MLPS = Registry("model.mlp", dense=Part(dense, dense_specs))


def mlp_spec(model: Model) -> Params:
    """The parameters of `mlp`."""
    return MLPS.specs(model.mlp, model)


def mlp(p: Params, x: Array, view: View, model: Model) -> tuple[Array, Extras]:
    """[B, T, D] -> [B, T, D]: the MLP that the model names."""
    scored = jnp.ones(x.shape[:2], bool) if view.scored is None else view.scored
    return with_extras(MLPS.apply(model.mlp, model, p, x, model, scored=scored), x)


def with_extras(result: Any, x: Array) -> tuple[Array, Extras]:
    """An MLP or a block gives `y`, or `y` followed by a loss term, a dict, or both."""
    y, *rest = result if isinstance(result, tuple) else (result,)
    extras: Extras = {}
    for more in rest:
        extras |= more if isinstance(more, dict) else {"loss": more}
    return y.astype(x.dtype), extras


def dropout(x: Array, view: View, site: int, model: Model) -> Array:
    """With a key for each row, a row's mask does not depend on how the batch is cut up.

    Each `site` in a layer has its own number. The embedding takes one that no layer's depth has.
    """
    if view.rngs is None:
        return x

    def kept(rng: Array) -> Array:
        return jax.random.bernoulli(jax.random.fold_in(rng, site), 1 - model.dropout, x.shape[1:])

    return jnp.where(jax.vmap(kept)(view.rngs), x * (1 / (1 - model.dropout)), 0).astype(x.dtype)
