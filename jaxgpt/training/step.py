"""One optimizer step, as a pure function of a state and a batch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import optax
from jax import Array

from jaxgpt.config import Config, Model, Optim
from jaxgpt.data.packing import Batch
from jaxgpt.errors import UserError
from jaxgpt.model.init import gpt_init, gpt_shapes, label
from jaxgpt.model.specs import Params
from jaxgpt.training.loss import checked_rows, count_targets, total_loss
from jaxgpt.training.optimizers import apply_gradient, hold, init_optimizer, release
from jaxgpt.training.schedules import learning_rate

NUMBERS = [
    field.name for field in msgspec.structs.fields(Optim) if not isinstance(field.default, str)
]


class Structure(NamedTuple):
    """What selects the compiled program."""

    model: Model
    optimizer: str
    schedule: str
    dtype: str
    remat: bool


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["seed", "steps", "numbers"],
    meta_fields=["structure"],
)
@dataclasses.dataclass(frozen=True)
class Recipe:
    """A config as JAX sees it: the structure is static, and the rest are the program's inputs."""

    structure: Structure
    seed: Any
    steps: Any
    numbers: dict[str, Any]

    @property
    def model(self) -> Model:
        return self.structure.model

    @classmethod
    def of(cls, config: Config) -> "Recipe":
        optim, train = config.optim, config.train
        numbers = {name: np.float32(getattr(optim, name)) for name in NUMBERS}
        seed, steps = np.uint32(config.seed), np.int32(train.steps)
        structure = Structure(config.model, optim.name, optim.schedule, train.dtype, train.remat)
        return cls(structure, seed, steps, numbers)

    def optim(self, taken: Any) -> Optim:
        """The settings, traced, with the rate that applies after `taken` steps."""
        kinds: dict[str, Any] = {
            "name": self.structure.optimizer,
            "schedule": self.structure.schedule,
        }
        optim = Optim(**kinds, **self.numbers)
        return msgspec.structs.replace(optim, lr=learning_rate(optim, taken, self.steps))


class State(NamedTuple):
    params: Params
    optimizer: optax.OptState
    step: Array
    """Steps taken."""
    diverged: Array
    """Set once a step was not finite. That step and all later ones leave the weights alone."""
    recipe: Recipe

    def converted(self, convert: Callable[[Any, Model, str], Any]) -> "State":
        """Within a program, `params` stay as the optimizer holds them: see `hold` and `release`."""
        model, optimizer, *_ = self.recipe.structure
        return self._replace(params=convert(self.params, model, optimizer))


class Metrics(NamedTuple):
    loss: Array
    """The mean over the step's real tokens, before its update."""
    lr: Array
    tokens: Array


class Totals(NamedTuple):
    """Sums over tokens, which add up across the passes of a step."""

    loss: Array
    grads: Any
    tokens: Array


@jax.jit
def start(recipe: Recipe, params: Params | None = None) -> State:
    if params is None:
        params = gpt_init(jax.random.key(recipe.seed), recipe.model)
    optimizer = init_optimizer(params, recipe.model, recipe.optim(0))
    return State(params, optimizer, jnp.int32(0), jnp.bool_(False), recipe)


def init_state(config: Config, params: Params | None = None) -> State:
    """The state before the first step, with fresh parameters unless some are given."""
    expected = gpt_shapes(config.model)
    if params is not None and jax.tree.map(np.shape, params) != jax.tree.map(np.shape, expected):
        raise UserError("the parameters do not have this model's shapes; use their own config")
    return start(Recipe.of(config), params)


def differentiate(state: State, batch: Batch, first_row: Any = 0) -> Totals:
    """One pass over rows [B, T] that begin at `first_row` of their step."""
    recipe, keys = state.recipe, None
    if recipe.model.dropout:
        key = jax.random.fold_in(jax.random.key(recipe.seed), label("dropout"))
        key = jax.random.fold_in(key, state.step)
        rows = first_row + jnp.arange(len(batch.inputs))
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, rows)
    model, optimizer, _, dtype, remat = recipe.structure

    def loss(held: Any) -> Array:
        return total_loss(release(held, model, optimizer), batch, model, keys, dtype, remat)

    return Totals(*jax.value_and_grad(loss)(state.params), count_targets(batch))


def update(state: State, totals: Totals) -> tuple[State, Metrics]:
    optim = state.recipe.optim(state.step)
    loss = totals.loss / totals.tokens
    allowed = jnp.isfinite(loss) & ~state.diverged
    params, optimizer, ok = apply_gradient(
        state.params,
        state.optimizer,
        totals.grads,
        totals.tokens,
        allowed,
        state.recipe.model,
        optim,
    )
    metrics = Metrics(loss, jnp.asarray(optim.lr), totals.tokens)
    return State(params, optimizer, state.step + ok, ~ok, state.recipe), metrics


@jax.jit
def compiled_step(state: State, batch: Batch) -> tuple[State, Metrics]:
    state = state.converted(hold)
    state, metrics = update(state, differentiate(state, batch))
    return state.converted(release), metrics


def train_step(state: State, batch: Batch) -> tuple[State, Metrics]:
    """Train on one batch [..., T]. It is compiled, and works under `jit`, `scan` and `vmap`."""
    return compiled_step(state, checked_rows(batch, state.recipe.model))
