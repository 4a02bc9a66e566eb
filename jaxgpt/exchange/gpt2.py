"""How the settings and arrays of transformers' GPT-2 correspond to ours."""

from typing import Any

import jax
import msgspec
import numpy as np
from numpy.typing import NDArray

from jaxgpt.config import Config, Model, override, preset
from jaxgpt.errors import UserError
from jaxgpt.exchange.arrays import check_expressible, checked
from jaxgpt.model.attention import MUP_HEAD_SIZE
from jaxgpt.model.init import gpt_shapes, gpt_specs
from jaxgpt.model.specs import Params, map_specs
from jaxgpt.storage.checkpoints import map_named, named

PREFIX, HEAD = "transformer.", "lm_head.weight"
# Ours, by dotted name, and theirs. Both hold matrices as [in, out], but for their head.
NAMES = {
    "token": "wte.weight",
    "position": "wpe.weight",
    "final_norm.gain": "ln_f.weight",
    "final_norm.bias": "ln_f.bias",
} | {
    f"blocks.{ours}.{leaf}": f"h.{{}}.{theirs}.{leaf.replace('gain', 'weight')}"
    for ours, theirs in {
        "attention_norm": "ln_1",
        "qkv": "attn.c_attn",
        "project": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
    }.items()
    for leaf in ("weight", "gain", "bias")
}
SIZES = {
    "vocab_size": "vocab_size",
    "context": "n_positions",
    "width": "n_embd",
    "layers": "n_layer",
    "heads": "n_head",
    "norm_eps": "layer_norm_epsilon",
}
# Other names for those. Where a config.json has both, transformers takes these.
ALIASES = {
    "max_position_embeddings": "n_positions",
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
}
# Their names for each of ours; an export takes the first.
ACTIVATIONS = {
    "gelu_tanh": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "gelu": ("gelu",),
    "relu": ("relu",),
    "relu2": ("relu2",),
    "silu": ("silu", "swish"),
}
# Settings of theirs that we have one value for.
FIXED = {
    "model_type": "gpt2",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
}
# What an export fills in where a model lacks it.
NEUTRAL = ("attention_bias", "mlp_bias", "norm_gain", "norm_bias")
# Settings that an export maps. The others must be GPT-2's, unless they are without effect.
MAPPED = (*SIZES, *NEUTRAL, "mlp_ratio", "tied", "mup")


def read_config(theirs: dict[str, Any]) -> Config:
    """Keys that a config.json leaves out have the values of GPT-2 124M."""
    theirs = theirs | {key: theirs[alias] for alias, key in ALIASES.items() if alias in theirs}
    for key, value in FIXED.items():
        if (found := theirs.get(key, value)) != value:
            raise UserError(
                f"this model's {key} is {found!r} and only {value!r} can be imported; give a plain "
                "GPT-2, such as distilbert/distilgpt2"
            )
    name = theirs.get("activation_function", "gelu_new")
    activation = next((ours for ours, names in ACTIVATIONS.items() if name in names), None)
    if activation is None:
        known = ", ".join(name for names in ACTIVATIONS.values() for name in names)
        raise UserError(f"this model's activation is {name!r}; give one that has {known}")
    settings = {ours: theirs[key] for ours, key in SIZES.items() if key in theirs}
    settings |= {"activation": activation, "tied": theirs.get("tie_word_embeddings", True)}
    config = preset("gpt2", model=settings)
    if isinstance(hidden := theirs.get("n_inner"), int):
        return override(config, {"model.mlp_ratio": hidden / config.model.width})
    return config


def read_boundary(theirs: dict[str, Any], vocab_size: int) -> int | None:
    """The first `eos_token_id` in the vocabulary. Small models often keep GPT-2's, which is not."""
    given = theirs.get("eos_token_id")
    ids = given if isinstance(given, list) else [given]
    return next((n for n in ids if type(n) is int and 0 <= n < vocab_size), None)


def read_params(arrays: dict[str, NDArray], model: Model, vocab_size: int) -> Params:
    """Our tree, without the rows that only round the vocabulary up from `vocab_size`."""
    arrays = {name.removeprefix(PREFIX): array for name, array in arrays.items()}
    if any(name.startswith(f"h.{model.layers}.") for name in arrays):
        raise UserError(f"the weights have more than n_layer ({model.layers}) layers; correct that")
    if model.tied and not np.array_equal(
        arrays.get(HEAD, token := arrays.get(NAMES["token"], 0)), token
    ):
        raise UserError(f"{HEAD} is not the embedding; set tie_word_embeddings to false")

    def ours(name: str, shape: tuple[int, ...]) -> NDArray:
        if name == "output.weight":
            return np.ascontiguousarray(checked(arrays, HEAD, shape[::-1])[:vocab_size].T)
        if name.startswith("blocks."):
            layers = map(NAMES[name].format, range(model.layers))
            return np.stack([checked(arrays, layer, shape[1:]) for layer in layers])
        return checked(arrays, NAMES[name], shape)[: vocab_size if name == "token" else None]

    return map_named(lambda name, leaf: ours(name, leaf.shape), gpt_shapes(model))


def write_config(model: Model) -> dict[str, Any]:
    activation = model.activation if model.activation in ACTIVATIONS else " or ".join(ACTIVATIONS)
    nearest = preset("gpt2", {"model.activation": activation}).model
    check_expressible(model, nearest, MAPPED, "GPT-2's architecture")
    return {
        "architectures": ["GPT2LMHeadModel"],
        **FIXED,
        **{theirs: getattr(model, ours) for ours, theirs in SIZES.items()},
        "n_inner": gpt_shapes(model)["blocks"]["mlp"]["up"]["weight"].shape[-1],
        "activation_function": ACTIVATIONS[model.activation][0],
        "tie_word_embeddings": model.tied,
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), model.dropout),
    }


def write_params(params: Params, model: Model) -> dict[str, NDArray]:
    """Gains that the model lacks become ones, and biases zeros."""
    specs = gpt_specs(msgspec.structs.replace(model, **dict.fromkeys(NEUTRAL, True)))
    neutral = map_specs(lambda s: np.broadcast_to(np.float32(s.role == "gain"), s.shape), specs)
    ours = named(neutral) | named(jax.device_get(params))
    if model.mup:
        ours |= without_mup(ours, model)
    theirs = {} if model.tied else {HEAD: ours.pop("output.weight").T}
    for name, array in ours.items():
        for layer, part in enumerate(array if name.startswith("blocks.") else [array]):
            theirs[PREFIX + NAMES[name].format(layer)] = part
    return theirs


def without_mup(ours: dict[str, NDArray], model: Model) -> dict[str, NDArray]:
    """The arrays that can take in muP's factors on the queries and on the logits."""
    queries = np.ones(3 * model.width, np.float32)
    queries[: model.width] = (MUP_HEAD_SIZE / model.head_size) ** 0.5
    scaled = {name: ours[name] * queries for name in ("blocks.qkv.weight", "blocks.qkv.bias")}
    return scaled | {
        name: ours[name] / model.widening for name in ("final_norm.gain", "final_norm.bias")
    }
