"""Only an optimizer that cannot tell may get the parameters as one vector."""

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import jaxgpt
from jaxgpt.accel import flat
from jaxgpt.training.recipe import Recipe


def scaled_by(factor):
    return lambda optim: optax.stateless_with_tree_map(lambda u, p: -optim.lr * factor(u, p) * u)


PLUGINS = {
    "rmsprop": (True, lambda optim: optax.rmsprop(optim.lr)),
    "global norm": (True, lambda optim: optax.clip_by_global_norm(optim.lr)),
    "lamb": (False, lambda optim: optax.lamb(optim.lr)),
    "adafactor": (False, lambda optim: optax.adafactor(optim.lr)),
    "by rank": (False, scaled_by(lambda u, p: u.ndim)),
    "by size": (False, scaled_by(lambda u, p: u.size**-0.5)),
    "by row": (False, scaled_by(lambda u, p: jnp.abs(p).sum(-1, keepdims=True))),
    "by maximum": (False, scaled_by(lambda u, p: p.max())),
}


def is_flat(name):
    return flat.Flat(Recipe.of(jaxgpt.preset(optim={"name": name}))).on


def test_which_built_in_optimizers_get_a_vector():
    assert list(filter(is_flat, ["adam", "adamw", "sgd", "lion", "muon"])) == [
        *("adam", "adamw", "sgd", "lion")
    ]


@pytest.mark.parametrize("name", PLUGINS)
def test_a_plugin_gets_a_vector_if_it_treats_all_numbers_alike(name):
    expected, build = PLUGINS[name]
    jaxgpt.register_optimizer("tried", build)
    assert is_flat("tried") == expected


def test_the_vector_changes_neither_the_run_nor_its_checkpoint(patch):
    optim = {"name": "adamw", "weight_decay": 0.5, "clip": 0.5, "output_lr_scale": 3}
    config = jaxgpt.preset(model={"norm_gain": True}, optim=optim, train={"steps": 20})
    whole = jaxgpt.train(config, "whole")
    jaxgpt.train(config, "parts", stop_at=10)
    patch(flat, "MAX_PARAMETERS", 0)
    parts = jaxgpt.train(config, "parts")
    chex.assert_trees_all_close(*jax.device_get((parts.params, whole.params)), atol=1e-5)
