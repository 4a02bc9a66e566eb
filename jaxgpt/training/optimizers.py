"""optax optimizers, and what a parameter's role means to them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxgpt.config import Model, Optim
from jaxgpt.model.backends import true_float32
from jaxgpt.model.init import count_parameters, gpt_specs
from jaxgpt.model.registry import Registry
from jaxgpt.model.specs import MATRICES, Params, Role, Spec, map_specs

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


def optimizer_layout(
    tree: Params, model: Model, optim: Optim
) -> tuple[Any, Callable[[Any], Params]]:
    """A tree like the parameters as the optimizer holds it, and the function that undoes that."""
    if OPTIMIZERS[optim.name].elementwise and count_parameters(model) <= MOST_RAVELLED:
        return ravel_pytree(tree)
    return tree, lambda same: same


def transformation(model: Model, optim: Optim) -> optax.GradientTransformation:
    return OPTIMIZERS[optim.name].build(optim, map_specs(lambda spec: spec.role, gpt_specs(model)))


def init_optimizer(params: Params, model: Model, optim: Optim) -> optax.OptState:
    return transformation(model, optim).init(optimizer_layout(params, model, optim)[0])


@true_float32
def apply_gradient(
    params: Params,
    state: optax.OptState,
    grads: Params,
    count: Array,
    allowed: Array,
    model: Model,
    optim: Optim,
) -> tuple[Params, optax.OptState, Array]:
    """One update from `grads` summed over `count` tokens, if `allowed` and finite, and whether."""
    optimizer, specs = OPTIMIZERS[optim.name], gpt_specs(model)

    def mean_gradient(spec: Spec, grad: Array, param: Array) -> Array:
        grad *= 1 / count
        return grad + optim.weight_decay * param if optimizer.l2 and spec.role in MATRICES else grad

    def moved(spec: Spec, param: Array, update: Array) -> Array:
        scale = {
            "embedding": optim.embedding_lr_scale,
            "hidden": 1.0,
            "output": optim.output_lr_scale,
        }.get(spec.role, optim.vector_lr_scale)
        update *= scale * model.widening ** optimizer.mup.get(spec.role, 0)
        if spec.role in MATRICES and not optimizer.l2:
            update -= optim.lr * optim.weight_decay * param
        return jnp.where(ok, param + update, param)

    grads, restore = optimizer_layout(map_specs(mean_gradient, specs, grads, params), model, optim)
    norm = optax.tree.norm(grads)
    # A bound on the update's size, which is cheaper than looking at every new weight.
    scales = 1 + optim.embedding_lr_scale + optim.output_lr_scale + optim.vector_lr_scale
    ok = allowed & jnp.isfinite(optim.lr * scales * (1 + norm + optim.weight_decay))
    # A zero gradient keeps the moments finite. Choosing between the old ones and the new would
    # make XLA copy them at every step.
    shrink = jnp.where((optim.clip > 0) & (norm > optim.clip), optim.clip / norm, 1)
    grads = jax.tree.map(lambda grad: jnp.where(ok, shrink * grad, 0), grads)
    updates, state = transformation(model, optim).update(
        grads, state, optimizer_layout(params, model, optim)[0]
    )
    if optim.name not in OPTIMIZERS.built_in:  # No such bound is known for it.
        ok &= jnp.isfinite(optax.tree.norm(updates))
    return map_specs(moved, specs, params, restore(updates)), state, ok
