"""The parameter tree: its specs, and its random start."""

import functools
import math
import zlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgpt.config import Model
from jaxgpt.model.layers import MLPS
from jaxgpt.model.specs import Params, Spec, is_spec, linear_spec, map_specs, matrix_std, norm_spec


def gpt_specs(model: Model) -> Params:
    """A `Spec` for each parameter. Those under "blocks" have a leading axis of layers."""
    D, V = model.width, model.vocab_size
    block = {
        "attention_norm": norm_spec(model),
        "qkv": linear_spec(model, D, 3 * D, bias=model.attention_bias),
        "project": linear_spec(model, D, D, bias=model.attention_bias, last=True),
        "mlp_norm": norm_spec(model),
        "mlp": MLPS[model.mlp].specs(model),
    }
    specs: Params = {
        "token": Spec((V, D), "embedding", model.init_std),
        "blocks": map_specs(lambda spec: spec._replace(shape=(model.layers, *spec.shape)), block),
        "output": {},
    }
    if model.position == "learned":
        specs["position"] = Spec((model.context, D), "embedding", model.init_std)
    if model.embedding_norm:
        specs["embedding_norm"] = norm_spec(model)
    if model.final_norm:
        specs["final_norm"] = norm_spec(model)
    if not model.tied:
        specs["output"]["weight"] = Spec((D, V), "output", matrix_std(model, D, "output", False))
    if model.output_bias:
        specs["output"]["bias"] = Spec((V,), "bias")
    return specs


def gpt_shapes(model: Model) -> Params:
    return map_specs(lambda spec: jax.ShapeDtypeStruct(spec.shape, jnp.float32), gpt_specs(model))


def count_parameters(model: Model) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(gpt_shapes(model)))


def key_for(key: Array, label: str) -> Array:
    """A key addressed by name, so that adding a parameter leaves the others as they were."""
    return jax.random.fold_in(key, zlib.crc32(label.encode()))


@functools.partial(jax.jit, static_argnames="model")
def gpt_init(key: Array, model: Model) -> Params:
    """Fresh float32 parameters, as nested dicts of arrays."""

    def draw(path: Any, spec: Spec) -> Array:
        centre = jnp.full(spec.shape, spec.role == "gain", jnp.float32)
        if not spec.std:
            return centre
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        return centre + spec.std * jax.random.normal(key_for(key, name), spec.shape, jnp.float32)

    return jax.tree.map_with_path(draw, gpt_specs(model), is_leaf=is_spec)
