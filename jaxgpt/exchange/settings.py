"""Between a config.json and our settings. What is not mapped is refused by name, both ways."""

from typing import Any

from msgspec.structs import replace

from jaxgpt.config import Config, Model, override, preset
from jaxgpt.errors import UserError
from jaxgpt.exchange.arrays import check_expressible, mismatches
from jaxgpt.exchange.model_types import GPT2, IGNORED, PLAIN, QWEN2, SIZES, TYPES, ModelType
from jaxgpt.model.init import gpt_shapes

# A model that lacks these exports with gains of one and biases of zero.
NEUTRAL = ("attention_bias", "qkv_bias", "mlp_bias", "norm_gain", "norm_bias", "qk_gain")
NEEDED = ("vocab_size", "context", "width", "layers", "heads")


def refusal(key: str, value: object, remedy: str) -> UserError:
    return UserError(f"this model's {key} is {value!r:.80}, which jaxgpt cannot follow; {remedy}")


def read_config(theirs: dict[str, Any]) -> tuple[ModelType, Config]:
    if (kind := TYPES.get(str(name := theirs.get("model_type", "gpt2")))) is None:
        raise refusal("model_type", name, f"give one of {', '.join(TYPES)}")
    theirs = kind.defaults | without_aliases(dict(theirs), kind)
    ours = {own: theirs.pop(key, None) for own, key in kind.fields.items()}
    check_unmapped(theirs, kind)
    for own in NEEDED + ("hidden",) * (kind is not GPT2 or ours["hidden"] is not None):
        if type(ours[own]) is not int or ours[own] < 1:
            raise refusal(kind.fields[own], ours[own], "give a whole number in its config.json")
    activations = {name: own for own, names in kind.activations.items() for name in names}
    if (activation := activations.get(str(ours["activation"]))) is None:
        raise refusal("activation", ours["activation"], f"give one of {', '.join(activations)}")
    ours |= {"activation": activation, "mlp_ratio": (ours.pop("hidden") or 0) / ours["width"] or 4}
    ours = {own: value for own, value in ours.items() if value is not None}
    base = preset("gpt2")
    start = {"init": base.model.init, "init_std": base.model.init_std}
    return kind, override(replace(base, model=Model()), model=start | kind.shape | ours)


def without_aliases(theirs: dict[str, Any], kind: ModelType) -> dict[str, Any]:
    """With one name for each field. Where there are two, the one that transformers takes."""
    if kind is GPT2:
        aliases = (own for own in NEEDED if SIZES[own] in theirs)
        renamed = {kind.fields[own]: theirs.pop(SIZES[own]) for own in aliases}
        return theirs | renamed
    key = "rope_scaling" if theirs.get("rope_scaling") else "rope_parameters"
    rope = theirs.pop(key, None) or {}
    unscaled = (None, "default")
    if not isinstance(rope, dict) or rope.get("rope_type", rope.get("type")) not in unscaled:
        raise refusal(key, rope, "give a model without RoPE scaling")
    layers = theirs.get("layer_types")
    if isinstance(layers, list) and all(layer == "full_attention" for layer in layers):
        del theirs["layer_types"]
    if "use_sliding_window" in kind.fixed:  # That field decides.
        theirs.pop("sliding_window", None)
    return theirs | {name: value for name, value in rope.items() if not name.endswith("type")}


def check_unmapped(theirs: dict[str, Any], kind: ModelType) -> None:
    for key, value in theirs.items():
        if key in (fixed := PLAIN | kind.fixed) and value != fixed[key]:
            raise refusal(key, value, f"give a model in which it is {fixed[key]!r}")
        if key not in fixed and value is not None and not IGNORED.fullmatch(key):
            raise refusal(key, value, "if it changes no logit, remove it from a copy's config.json")


def nearest(model: Model, kind: ModelType) -> Model:
    """The model of this type that is most like `model`, with any gains and biases that it lacks."""
    own = {key: getattr(model, key) for key in kind.fields if key != "hidden"}
    own = {f"given_{k}" if k in ("kv_heads", "head_size") else k: v for k, v in own.items()}
    if "attention_bias" in own:
        own["attention_bias"] |= model.qkv_bias
    own |= {"mlp_ratio": model.mlp_ratio, "given_head_size": model.head_size}
    own["given_head_size"] += model.head_size % 2 * ("rope_base" in own)
    return Model(**own | kind.shape)


def type_mismatches(model: Model, kind: ModelType) -> list[str]:
    theirs = nearest(model, kind)
    free = [key for key in NEUTRAL if getattr(theirs, key)] + ["qkv_bias"] * theirs.attention_bias
    free += [key for key in kind.fields if key != "activation"]
    free += ["mup"] * theirs.norm_gain  # Its factors go into gains.
    if model.activation not in kind.activations:
        theirs = replace(theirs, activation=" or ".join(kind.activations))
    uneven = kind.name == "llama" and bool(model.width % model.heads)
    return mismatches(model, theirs, free) + ["model.heads must divide model.width"] * uneven


def type_for(model: Model, origin: str) -> ModelType:
    """The type `origin` if it fits, else the first that does."""
    # For any qwen2, transformers puts Qwen's way of cutting text in place of the tokenizer's own.
    kinds = [kind for kind in TYPES.values() if kind is not QWEN2 or origin == kind.name]
    kind = min(kinds, key=lambda kind: (len(type_mismatches(model, kind)), kind.name != origin))
    check_expressible(type_mismatches(model, kind), f"transformers' nearest type, {kind.name},")
    return kind


def write_config(model: Model, kind: ModelType) -> dict[str, Any]:
    theirs = nearest(model, kind)
    special = {
        "hidden": gpt_shapes(model)["blocks"]["mlp"]["down"]["weight"].shape[-2],
        "activation": kind.activations[model.activation][0],
        "logit_softcap": model.logit_softcap or None,
    }
    dropouts = ("attn_pdrop", "embd_pdrop", "resid_pdrop") if kind is GPT2 else ()
    return {
        "architectures": [kind.architecture],
        "model_type": kind.name,
        **kind.fixed,
        **{key: special.get(own, getattr(theirs, own, None)) for own, key in kind.fields.items()},
        **dict.fromkeys(dropouts, model.dropout),
    }
