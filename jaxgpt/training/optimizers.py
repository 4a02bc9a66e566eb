"""optax optimizers, and what a parameter's role means to them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxgpt.config import Model, Optim
from jaxgpt.model.backends import true_float32
from jaxgpt.model.init import count_parameters, gpt_shapes, gpt_specs
from jaxgpt.model.registry import Registry
from jaxgpt.model.specs import MATRICES, Params, Role, is_spec, map_specs

# Below this size a step's time goes on launching kernels, and one vector needs fewer of them:
# microgpt runs a third faster. Above it the copy costs more than that saves.
MOST_RAVELLED = 50_000


class Optimizer(NamedTuple):
    build: Callable[[Optim, Params], optax.GradientTransformation]
    """From the settings, with this step's rate as `lr`, and each parameter's role."""
    mup: dict[Role, int] = {"hidden": -1}  # noqa: RUF012
    """Under muP, the power of the widening that multiplies each role's rate."""
    elementwise: bool = False
    """Whether it treats every number alike, so that all may stand in one vector."""
    l2: bool = False
    """Whether weight decay goes through the gradient."""


def adam(optim: Optim, roles: Params) -> optax.GradientTransformation:
    return optax.adam(optim.lr, optim.b1, optim.b2, optim.eps)


def muon(optim: Optim, roles: Params) -> optax.GradientTransformation:
    """Muon on hidden matrices, all layers at once, and Adam on the rest."""
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)
    return optax.contrib.muon(
        optim.lr,
        beta=optim.muon_momentum,
        eps=optim.eps,
        adam_b1=optim.b1,
        adam_b2=optim.b2,
        muon_weight_dimension_numbers=jax.tree.map(
            lambda role: axes if role == "hidden" else None, roles
        ),
    )


OPTIMIZERS: Registry[Optimizer] = Registry(
    "optim.name",
    adam=Optimizer(adam, elementwise=True, l2=True),
    adamw=Optimizer(adam, elementwise=True),
    muon=Optimizer(muon, mup={}),
    sgd=Optimizer(
        lambda optim, roles: optax.sgd(optim.lr, optim.b1),
        mup={"embedding": 1, "output": 1, "gain": 1, "bias": 1},
        elementwise=True,
    ),
    lion=Optimizer(
        lambda optim, roles: optax.lion(optim.lr, optim.b1, optim.b2, weight_decay=0.0),
        elementwise=True,
    ),
)


def ravels(model: Model, name: str) -> bool:
    return OPTIMIZERS[name].elementwise and count_parameters(model) <= MOST_RAVELLED


def hold(tree: Params, model: Model, name: str) -> Any:
    """A tree like the parameters, as the optimizer holds it."""
    return ravel_pytree(tree)[0] if ravels(model, name) else tree


def release(held: Any, model: Model, name: str) -> Params:
    """The inverse of `hold`."""
    if not ravels(model, name):
        return held
    shapes, tree = jax.tree.flatten(gpt_shapes(model))
    parts = jax.lax.split(held, [shape.size for shape in shapes])
    return jax.tree.unflatten(tree, map(jnp.reshape, parts, [shape.shape for shape in shapes]))


def by_role(value: Callable[[Role], Any], model: Model, name: str) -> Any:
    """The `value` of each parameter's role, as the optimizer holds it."""
    specs = gpt_specs(model)
    if not ravels(model, name):
        return map_specs(lambda spec: value(spec.role), specs)
    leaves = jax.tree.leaves(specs, is_leaf=is_spec)
    roles = np.repeat([spec.role for spec in leaves], [math.prod(spec.shape) for spec in leaves])
    values = jnp.zeros(len(roles), jnp.float32)
    for role in dict.fromkeys(spec.role for spec in leaves):
        values = jnp.where(roles == role, value(role), values)
    return values


def transformation(model: Model, optim: Optim) -> optax.GradientTransformation:
    return OPTIMIZERS[optim.name].build(optim, map_specs(lambda spec: spec.role, gpt_specs(model)))


def init_optimizer(params: Params, model: Model, optim: Optim) -> optax.OptState:
    return transformation(model, optim).init(hold(params, model, optim.name))


@true_float32
def apply_gradient(
    params: Any,
    state: optax.OptState,
    grads: Any,
    count: Array,
    allowed: Array,
    model: Model,
    optim: Optim,
) -> tuple[Any, optax.OptState, Array]:
    """Update held `params` by `grads` of `count` tokens, if `allowed` and finite; and whether."""
    optimizer = OPTIMIZERS[optim.name]
    rates = {
        "embedding": optim.embedding_lr_scale,
        "hidden": 1.0,
        "output": optim.output_lr_scale,
    }

    def rate(role: Role) -> Any:
        return rates.get(role, optim.vector_lr_scale) * model.widening ** optimizer.mup.get(role, 0)

    def moved(param: Array, update: Array, rate: Any, decay: Any) -> Array:
        update *= rate
        if not optimizer.l2:
            update -= optim.lr * decay * param
        return jnp.where(ok, param + update, param)

    decays = by_role(lambda role: optim.weight_decay if role in MATRICES else 0, model, optim.name)
    if optimizer.l2:
        grads = jax.tree.map(lambda grad, p, decay: grad + count * decay * p, grads, params, decays)
    norm = optax.tree.norm(grads) / count
    # A bound on the update's size, which is cheaper than looking at every new weight.
    scales = 1 + optim.embedding_lr_scale + optim.output_lr_scale + optim.vector_lr_scale
    ok = allowed & jnp.isfinite(optim.lr * scales * (1 + norm + optim.weight_decay))
    # A zero gradient keeps the moments finite. Choosing between the old ones and the new would
    # make XLA copy them at every step.
    shrink = jnp.where((optim.clip > 0) & (norm > optim.clip), optim.clip / norm, 1) / count
    grads = jax.tree.map(lambda grad: jnp.where(ok, shrink * grad, 0), grads)
    updates, state = transformation(model, optim).update(grads, state, params)
    if optim.name not in OPTIMIZERS.built_in:  # No such bound is known for it.
        ok &= jnp.isfinite(optax.tree.norm(updates))
    params = jax.tree.map(moved, params, updates, by_role(rate, model, optim.name), decays)
    return params, state, ok
