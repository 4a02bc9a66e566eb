"""Linear layers, norms, activations and MLPs."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgpt.config import Model
from jaxgpt.model.backends import matmul, spread
from jaxgpt.model.registry import Registry
from jaxgpt.model.specs import Params, linear_spec

NORM_EPS = 1e-5


def linear(p: Params, x: Array) -> Array:
    """[..., in] -> [..., out]."""
    y = matmul(x.reshape(-1, x.shape[-1]), p["weight"])
    if "bias" in p:
        y += spread(p["bias"], len(y))
    return y.reshape(*x.shape[:-1], -1)


def rms_norm(x: Array) -> Array:
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + NORM_EPS)


def layer_norm(x: Array) -> Array:
    return rms_norm(x - jnp.mean(x, -1, keepdims=True))


NORMS: Registry[Callable[[Array], Array]] = Registry(
    "model.norm", rms=rms_norm, layer=layer_norm, none=lambda x: x
)


def norm(p: Params, x: Array, model: Model) -> Array:
    """[..., D] -> [..., D], computed in float32."""
    y = NORMS[model.norm](x.reshape(-1, x.shape[-1]).astype(jnp.float32))
    if "gain" in p:
        y *= spread(p["gain"], len(y))
    if "bias" in p:
        y += spread(p["bias"], len(y))
    return y.reshape(x.shape).astype(x.dtype)


def gelu(x: Array) -> Array:
    # jax.nn.gelu goes through erfc, which makes a CPU step up to a tenth slower.
    return 0.5 * x * (1 + lax.erf(x * 0.5**0.5))


def gated(activation: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """[..., 2F] -> [..., F]: one half opens and closes the other."""

    def apply(x: Array) -> Array:
        gate, value = jnp.split(x, 2, axis=-1)
        return activation(gate) * value

    return apply


ACTIVATIONS: Registry[Callable[[Array], Array]] = Registry(
    "model.activation",
    relu=jax.nn.relu,
    relu2=lambda x: jnp.square(jax.nn.relu(x)),
    gelu=gelu,
    gelu_tanh=jax.nn.gelu,
    silu=jax.nn.silu,
    swiglu=gated(jax.nn.silu),
    geglu=gated(gelu),
)


class MLP(NamedTuple):
    """The parameters of one block's MLP, and the function [..., D] -> [..., D] that uses them."""

    specs: Callable[[Model], Params]
    apply: Callable[[Params, Array, Model], Array]


def dense_specs(model: Model) -> Params:
    hidden = max(1, round(model.mlp_ratio * model.width))
    probe = jax.ShapeDtypeStruct((1, 2 * hidden), jnp.float32)
    inputs_per_unit = 2 * hidden // jax.eval_shape(ACTIVATIONS[model.activation], probe).shape[-1]
    return {
        "up": linear_spec(model, model.width, inputs_per_unit * hidden, bias=model.mlp_bias),
        "down": linear_spec(model, hidden, model.width, bias=model.mlp_bias, last=True),
    }


def dense(p: Params, x: Array, model: Model) -> Array:
    # Working the activation out again for the gradient is quicker than storing its parts.
    activation = jax.checkpoint(ACTIVATIONS[model.activation])
    return linear(p["down"], activation(linear(p["up"], x)))


MLPS: Registry[MLP] = Registry("model.mlp", dense=MLP(dense_specs, dense))
