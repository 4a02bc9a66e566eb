"""What differs between one run and a cohort, whose arrays have a leading axis of members."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
import optax
from numpy.typing import NDArray

from jaxgpt.accel.placement import Layout
from jaxgpt.config import Config
from jaxgpt.model.specs import Params
from jaxgpt.parts import numbers_of, with_numbers, with_options
from jaxgpt.training.recipe import Recipe
from jaxgpt.training.step import State, initial_state


def start(recipe: Recipe, params: Params | None, *, layout: Layout) -> State:
    """Made in place, so that no device ever holds all of a sharded state."""
    begin = jax.vmap(initial_state, (0, None)) if recipe.seed.ndim else initial_state
    return layout.keep_weights(begin(recipe, params))


def choose(better: NDArray, new: Params, old: Params) -> Params:
    """A copy of `new` for the members that are `better`, and of `old` for the others."""
    return (jax.vmap(optax.tree.where) if better.ndim else optax.tree.where)(better, new, old)


def stacked(config: Config, configs: Sequence[Config]) -> Recipe:
    """One run's recipe, or a cohort's, whose numbers have an axis of members."""
    recipe = Recipe.of(config)
    if len(configs) == 1:
        return recipe
    own = [numbers_of(with_options(c).model) | numbers_of(c.optim) for c in configs]
    numbers = {key: np.array([member[key] for member in own], np.float32) for key in own[0]}
    return dataclasses.replace(
        recipe,
        model=with_numbers(recipe.model, numbers),
        optim=with_numbers(recipe.optim, numbers),
        seed=np.array([member.seed for member in configs], np.uint32),
        steps=np.full(len(configs), recipe.steps),
    )
