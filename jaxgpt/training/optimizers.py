"""From gradients to updates: one optax chain, around the rule that the config names."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from optax import GradientTransformation as Transformation

from jaxgpt.config import Model, Optim
from jaxgpt.model.specs import MATRICES, ROLES, Role
from jaxgpt.parts import Registry

Roles = Any
"""A tree like the parameters, with the `Role` of each array, or each number's index in ROLES."""


def optimizer(optim: Optim, model: Model, roles: Roles) -> Transformation:
    """The settings are traced, and `optim.lr` is this step's rate."""
    decays = by_role(dict.fromkeys(MATRICES, optim.weight_decay), roles)
    coupled = optim.name == "adam"
    return optax.named_chain(
        ("l2", add_params(1, decays) if coupled else optax.identity()),
        ("clip", clip_by_norm(optim.clip)),
        ("rule", OPTIMIZERS.apply(optim.name, model, optim, roles=roles)),
        ("rates", multiply(by_role(rate_scales(optim, model), roles))),
        ("decay", optax.identity() if coupled else add_params(-optim.lr, decays)),
    )


def update_size(optim: Optim, state: Any, updates: optax.Updates) -> ArrayLike:
    """Finite if the update is. For a known rule, the norm that clipping takes anyway bounds it."""
    if optim.name not in OPTIMIZERS.built_in:
        return optax.tree.norm(updates)
    scales = 1 + optim.embedding_lr_scale + optim.output_lr_scale + optim.vector_lr_scale
    return optim.lr * scales * (1 + state["clip"] + optim.weight_decay)


def adam(optim: Optim) -> Transformation:
    return optax.adam(optim.lr, optim.b1, optim.b2, optim.eps, nesterov=optim.nesterov)


def muon(optim: Optim, roles: Roles) -> Transformation:
    """Muon on hidden matrices, all layers at once, and Adam on the rest."""
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)
    orthogonalised = optax.chain(
        optax.contrib.scale_by_muon(
            beta=optim.muon_momentum,
            eps=optim.eps,
            weight_dimension_numbers=lambda tree: jax.tree.map(lambda _: axes, tree),
        ),
        optax.stateless_with_tree_map(lambda u, _: u * max(1, u.shape[-1] / u.shape[-2]) ** 0.5),
        optax.scale_by_learning_rate(optim.lr),
    )
    labels = jax.tree.map(lambda role: "muon" if role == "hidden" else "adam", roles)
    return optax.partition({"adam": adam(optim), "muon": orthogonalised}, labels)


OPTIMIZERS = Registry(
    "optim.name",
    adam=adam,
    adamw=adam,
    muon=muon,
    sgd=lambda optim: optax.sgd(optim.lr, optim.b1, optim.nesterov),
    lion=lambda optim: optax.lion(optim.lr, optim.b1, optim.b2, weight_decay=0.0),
)


def rate_scales(optim: Optim, model: Model) -> dict[Role, ArrayLike]:
    """What multiplies the rate of each role, with muP's correction for the width."""
    m = model.widening
    hidden, others = {"muon": (1, 1), "sgd": (1, m)}.get(optim.name, (1 / m, 1))
    return {
        "hidden": hidden,
        "embedding": others * optim.embedding_lr_scale,
        "output": others * optim.output_lr_scale,
        "gain": others * optim.vector_lr_scale,
        "bias": others * optim.vector_lr_scale,
    }


def by_role(values: Mapping[Any, ArrayLike], roles: Roles) -> optax.Params:
    """The value for each parameter's role, or 0."""

    def value(role: Any) -> ArrayLike:
        if isinstance(role, str):
            return values.get(role, 0)
        result: ArrayLike = 0.0
        for name, own in values.items():
            result = jnp.where(role == ROLES.index(name), own, result)
        return result

    return jax.tree.map(value, roles)


def clip_by_norm(limit: float) -> Transformation:
    """A limit of 0 is none. Its state is the last norm."""

    def update(grads: optax.Updates, state: Any, params: Any = None) -> tuple[Any, Any]:
        norm = optax.tree.norm(grads)
        factor = jnp.where((limit > 0) & (norm > limit), limit / norm, 1)
        return optax.tree.scale(factor, grads), norm

    return Transformation(lambda params: jnp.float32(0), update)


def multiply(factors: optax.Params) -> Transformation:
    return optax.stateless(lambda updates, params: optax.tree.mul(updates, factors))


def add_params(rate: float, factors: optax.Params) -> Transformation:
    def added(updates: optax.Updates, params: optax.Params | None) -> optax.Updates:
        return jax.tree.map(lambda u, p, factor: u + rate * factor * p, updates, params, factors)

    return optax.stateless(added)
