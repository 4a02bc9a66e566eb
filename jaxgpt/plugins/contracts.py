"""What each kind of part is given, and what it must give back. These are traced, never run."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxgpt.config import Model, Optim
from jaxgpt.data.packing import Batch
from jaxgpt.model.gpt import activations_of
from jaxgpt.model.init import gpt_roles, gpt_specs
from jaxgpt.model.layers import Extras, causal_view, with_extras
from jaxgpt.model.specs import MATRICES, ROLES, Params, is_spec, map_specs
from jaxgpt.parts import Pinned, Registry, numbers_of, with_numbers
from jaxgpt.training.loss import total_loss
from jaxgpt.training.metrics import Step

ROWS = 2
CAPTURED = ("queries", "keys", "values")
COLUMNS = ("step", "steps", "loss", "lr", "tokens", "extra_loss")
SCORES = ("accuracy", "exact_match", "examples")


class ContractError(Exception):
    """Its message follows the part's name."""


@dataclasses.dataclass
class Trial:
    table: Registry
    name: Pinned
    read: set[str]
    """The fields of `Step` that a metric has looked at."""
    specs: str = ""
    """The roles of its parameters, which its program does not show."""

    def __call__(self, model: Model, *args: object, **offered: object) -> object:
        return self.table.apply(self.name, model, *args, **offered)


def expect(value: object, *shapes: tuple[int, ...], what: str = "") -> Array:
    found = type(value).__name__
    if isinstance(value, Array):
        if value.shape in shapes and jnp.issubdtype(value.dtype, jnp.floating):
            return value
        found = f"{value.dtype} of shape {value.shape}"
    wanted = " or ".join(map(str, shapes))
    raise ContractError(f"returns {found}{what}; it must be a float array of shape {wanted}")


def is_reserved(name: str) -> bool:
    return name in COLUMNS or name in SCORES or name.startswith("valid_")


def filled(specs: Params, x: Array) -> Params:
    return map_specs(lambda spec: jnp.full(spec.shape, x * spec.std), specs)


def activation(trial: Trial, x: Array, model: Model) -> Array:
    B, T, F = ROWS, model.context, 2 * model.width
    return expect(trial(model, jnp.full((B, T, F), x)), (B, T, F), (B, T, F // 2))


def norm(trial: Trial, x: Array, model: Model) -> Array:
    x = jnp.full((ROWS, model.context, model.width), x)
    return expect(trial(model, x, norm_eps=model.norm_eps), x.shape)


def attention(trial: Trial, x: Array, model: Model) -> Array:
    q, k, v = (jnp.full((ROWS, model.heads, model.context, model.head_size), x) for _ in "qkv")
    mask = causal_view(model.context).mask
    return expect(trial(model, q, k, v, mask, drop=lambda weights: weights * x), q.shape)


def output_of(result: object) -> object:
    return result[0] if isinstance(result, tuple) and result else result


def with_parameters(trial: Trial, x: Array, model: Model) -> tuple[Array, Extras, Params]:
    """An MLP or a block."""
    specs = trial.table.specs(trial.name, model)
    leaves = jax.tree.leaves(specs, is_leaf=is_spec)
    if not isinstance(specs, dict) or not all(map(is_spec, leaves)):
        raise ContractError("has specs that are not a dict of jaxgpt.Spec")
    if roles := {spec.role for spec in leaves} - set(ROLES):
        raise ContractError(f"has the role {roles.pop()!r}; choose from {', '.join(ROLES)}")
    # Stacked over layers, a vector would pass for a matrix, and Muon would mix the layers.
    if any(spec.role in MATRICES and len(spec.shape) < 2 for spec in leaves):
        raise ContractError("has a matrix of fewer than two axes; give it the role gain or bias")
    trial.specs = str(map_specs(lambda spec: spec.role, specs))
    p, x = filled(specs, x), jnp.full((ROWS, model.context, model.width), x)
    view = causal_view(model.context, jnp.zeros(x.shape[:2], int))._replace(scored=x[..., 0] > 0)
    is_mlp = trial.table.key == "model.mlp"
    if is_mlp:
        result = trial(model, p, x, model, scored=view.scored)
    else:
        result = trial(model, p, x, view, model, cache=None, tail=0)
    expect(output_of(result), x.shape)
    rest = result[1:] if isinstance(result, tuple) else ()
    if sum(not isinstance(more, dict) or "loss" in more for more in rest) > 1:
        raise ContractError("gives two terms of the loss; add them up")
    y, extras = with_extras(result, x)
    taken = ("residual", "mask", "scored", *(CAPTURED if is_mlp else ()))
    for name, value in extras.items():
        if name == "loss":
            expect(value, (), x.shape[:2], what=" as its term of the loss")
        elif not isinstance(value, Array) or is_reserved(name) or name in taken:
            raise ContractError(f"cannot log {name!r}; give a JAX array, under a name of its own")
        elif value.shape[:1] not in ((), (ROWS,)):
            raise ContractError(
                f"cannot log {name!r}; give a scalar, or an array [B, ...] to capture"
            )
    if trial.table.takes(trial.name, "cache") and not extras.keys() >= set(CAPTURED):
        raise ContractError("takes a cache, so it must return the dict that self_attention gives")
    if not is_mlp and trial.table.takes(trial.name, "tail"):
        last = output_of(trial(model, p, x, view, model, cache=None, tail=1))
        expect(last, x.shape, (ROWS, 1, model.width), what=" with a tail of 1")
    return y, extras, p


def optimizer(trial: Trial, x: Array, model: Model) -> tuple[optax.Updates, optax.OptState]:
    optim, specs = Optim(), gpt_specs(model)
    optim = with_numbers(optim, dict.fromkeys(numbers_of(optim), x + 0))
    built = trial(model, optim, roles=gpt_roles(model))
    if not isinstance(built, optax.GradientTransformation):
        raise ContractError(f"returns {type(built).__name__}; it must be an optax optimizer")
    params, grads = filled(specs, x), filled(specs, x)
    updates, state = built.update(grads, built.init(params), params)
    jax.tree.map(lambda p, u: expect(u, p.shape, what=" as an update"), params, updates)
    return updates, state


def loss(trial: Trial, x: Array, model: Model) -> Array:
    logits = jnp.full((ROWS, model.context, model.vocab_size), x)
    targets = jnp.full(logits.shape[:2], x, jnp.int32)
    return expect(
        trial(model, logits, targets), targets.shape, what=", not a loss for each position"
    )


def metric(trial: Trial, x: Array, model: Model) -> Array:
    if is_reserved(trial.name):
        raise ContractError("has the name of a column that every run records; give it another")
    params, grads, updates = (filled(gpt_specs(model), x) for _ in range(3))
    ids = jnp.zeros((ROWS, model.context), jnp.int32)
    *_, extras, view = total_loss(params, Batch(ids, ids), model)
    activations = activations_of(extras, view, model) | {"mask": view.mask, "scored": ids == 0}
    step = Step(model, params, grads, updates, activations)

    class Watched:
        def __getattr__(self, name: str) -> object:
            trial.read.add(name)
            return getattr(step, name)

    value = trial(model, Watched())
    if "activations" in trial.read and trial.read & {"grads", "updates"}:
        raise ContractError(
            "reads activations, which are gone once the gradient is whole; make it two"
        )
    number = isinstance(value, Array | int | float)
    return expect(jnp.asarray(value, jnp.float32) if number else value, ())


CONTRACTS: dict[str, Callable[[Trial, Array, Model], object]] = {
    "model.activation": activation,
    "model.norm": norm,
    "model.attention": attention,
    "model.mlp": with_parameters,
    "model.block": with_parameters,
    "optim.name": optimizer,
    "train.loss": loss,
    "train.log": metric,
}
