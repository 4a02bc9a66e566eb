"""What holds for the forward pass, whichever parts it is made of."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpt
from jaxgpt.model.attention import ATTENTIONS
from jaxgpt.model.gpt import BLOCKS
from jaxgpt.model.layers import ACTIVATIONS, MLPS, NORMS

SMALL = {"vocab_size": 11, "width": 8, "heads": 2, "context": 8}
BIASES = ["attention_bias", "mlp_bias", "output_bias", "norm_gain", "norm_bias"]
VARIANTS = {
    "biased and tied": dict.fromkeys([*BIASES, "tied", "final_norm"], True) | {"layers": 2},
    "rope and mup": {"position": "rope", "qk_norm": True, "mup": True, "embedding_norm": False},
    "as in Llama": {"position": "rope", "heads": 4, "kv_heads": 2, "head_size": 6, "rope_base": 50},
    "post-norm, no positions": {"norm_place": "post", "position": "none", "norm_eps": 0.1},
    **{
        f"{table.key}={name}": {field: name}
        for table in (ACTIVATIONS, NORMS, MLPS, ATTENTIONS, BLOCKS)
        for name in sorted(table.built_in)
        if name != getattr(jaxgpt.Model(), field := table.key.removeprefix("model."))
    },
}
TOKENS = np.array([3, 1, 4, 10, 5, 9, 2, 6])

apply = jax.jit(jaxgpt.gpt_apply, static_argnums=2)


def build(**changes):
    """A model whose parameters, biases included, are all large enough to matter."""
    model = jaxgpt.preset(model=SMALL | changes).model
    random = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: jaxgpt.gpt_init(jax.random.key(0), model))
    return jax.tree.map(lambda x: random.normal(0, 0.3, x.shape).astype("f4"), shapes), model


@pytest.mark.parametrize("changes", VARIANTS.values(), ids=VARIANTS)
def test_every_part_is_causal_and_keeps_to_its_document(changes):
    params, model = build(**changes)
    rows = np.array([TOKENS, [*TOKENS[:4], 0, *TOKENS[5:]], TOKENS, np.roll(TOKENS, -3)])
    segments = np.zeros_like(rows)
    segments[2, 3:] = 1
    whole, edited, packed, second = np.asarray(apply(params, rows, model, segments=segments))
    assert whole.shape == (8, 11)
    np.testing.assert_allclose(edited[:4], whole[:4], atol=1e-6)
    assert (abs(edited[4:] - whole[4:]).max(axis=1) > 1e-4).all()
    np.testing.assert_allclose(packed, [*whole[:3], *second[:5]], atol=1e-5)


@pytest.mark.parametrize("name", ["biased and tied", "rope and mup", "model.activation=swiglu"])
def test_every_parameter_gets_a_gradient(name):
    params, model = build(**VARIANTS[name])
    batch = jaxgpt.Batch(TOKENS, np.roll(TOKENS, -1))
    gradient = jax.jit(jax.grad(jaxgpt.gpt_loss), static_argnums=2)(params, batch, model)
    for path, leaf in jax.tree.leaves_with_path(jax.device_get(gradient)):
        assert 0 < abs(leaf).max() < np.inf, path


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("relu", [0, 2]),
        ("relu2", [0, 4]),
        ("gelu", [-0.158655, 1.954500]),
        ("gelu_tanh", [-0.158808, 1.954598]),
        ("silu", [-0.268941, 1.761594]),
        ("swiglu", [-0.537883]),
        ("geglu", [-0.317311]),
    ],
)
def test_activation_values(name, expected):
    np.testing.assert_allclose(ACTIVATIONS[name].apply(jnp.array([-1.0, 2.0])), expected, atol=2e-6)


@pytest.mark.parametrize(
    ("name", "expected"), [("rms", [0.2, 1.4]), ("layer", [-1, 1]), ("none", [1, 7])]
)
def test_norm_values(name, expected):
    np.testing.assert_allclose(NORMS[name].apply(jnp.array([1.0, 7.0])), expected, atol=1e-5)


def test_rope_tells_the_order_of_earlier_tokens():
    params, model = build(position="rope")
    first, swapped = np.asarray(apply(params, np.array([[1, 2, 3], [2, 1, 3]]), model))
    assert abs(first[-1] - swapped[-1]).max() > 1e-3


def by_hand(params, tokens, model):
    """One layer without biases or gains, in NumPy and a head at a time."""
    p = jax.tree.map(lambda x: x[0], params["blocks"])
    T, K, post = len(tokens), model.head_size, model.norm_place == "post"

    def rms(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + model.norm_eps)

    def turned(x):
        angles = np.arange(T)[:, None] / model.rope_base ** (np.arange(0, K, 2) / K)
        z = (x[:, : K // 2] + 1j * x[:, K // 2 :]) * np.exp(
            1j * angles * (model.position == "rope")
        )
        return np.hstack([z.real, z.imag])

    def attention(x):
        parts, heads = np.hsplit(x @ p["qkv"]["weight"], model.heads + 2 * model.kv_heads), []
        for head in range(model.heads):
            k, v = parts[model.heads + head * model.kv_heads // model.heads :: model.kv_heads]
            weights = np.tril(np.exp(turned(parts[head]) @ turned(k).T / K**0.5))
            heads.append(weights / weights.sum(-1, keepdims=True) @ v)
        return np.hstack(heads) @ p["project"]["weight"]

    def mlp(x):
        return np.maximum(x @ p["mlp"]["up"]["weight"], 0) @ p["mlp"]["down"]["weight"]

    x = rms(params["token"][tokens])
    for branch in attention, mlp:
        x = rms(x + branch(x)) if post else x + branch(rms(x))
    return x @ params["output"]["weight"]


@pytest.mark.parametrize("name", ["as in Llama", "post-norm, no positions"])
def test_the_switches_do_what_they_say(name):
    params, model = build(**VARIANTS[name])
    expected = by_hand(params, TOKENS, model)
    np.testing.assert_allclose(apply(params, TOKENS, model), expected, atol=1e-5)


@pytest.mark.parametrize("layers", [2, 7], ids=["unrolled", "scanned"])
def test_capture_gives_each_layers_activations(layers):
    params, model = build(layers=layers, kv_heads=1)
    capture = jax.jit(lambda: jaxgpt.gpt_apply(params, TOKENS[None], model, capture=True))
    logits, seen = jax.device_get(capture())
    assert {name: x.shape[2:] for name, x in seen.items()} == {
        "residual": (8, 8),
        "attention": (2, 8, 8),
        "queries": (2, 8, 4),
        "keys": (1, 8, 4),
        "values": (1, 8, 4),
    }
    assert {x.shape[:2] for x in seen.values()} == {(layers, 1)}
    np.testing.assert_allclose(seen["residual"][-1] @ params["output"]["weight"], logits, atol=1e-5)
    weights = np.tril(np.exp(seen["queries"] @ seen["keys"].mT / 2))
    np.testing.assert_allclose(seen["attention"], weights / weights.sum(-1)[..., None], atol=1e-5)


def test_any_leading_axes():
    params, model = build()
    tokens = np.random.default_rng(0).integers(11, size=(2, 3, 5))
    logits = np.asarray(apply(params, tokens, model))
    assert logits.shape == (2, 3, 5, 11)
    np.testing.assert_allclose(logits[1, 2], apply(params, tokens[1, 2], model), atol=1e-5)


def test_only_a_key_turns_dropout_on():
    params, model = build(dropout=0.5)
    np.testing.assert_array_equal(apply(params, TOKENS, model), apply(params, TOKENS, build()[1]))
    one, again, other = (apply(params, TOKENS, model, key=jax.random.key(n)) for n in (0, 0, 1))
    np.testing.assert_array_equal(one, again)
    assert not np.allclose(one, other)


def test_a_scanned_model_equals_an_unrolled_one(monkeypatch):
    params, model = build(layers=3, dropout=0.1)
    batch = jaxgpt.Batch(TOKENS, np.roll(TOKENS, -1))
    results, loops = [], []
    for most in (2, 3):
        monkeypatch.setattr("jaxgpt.model.gpt.MAX_UNROLLED", most)
        loss = jax.value_and_grad(lambda p: jaxgpt.gpt_loss(p, batch, model, key=jax.random.key(0)))
        traced = jax.jit(loss).trace(params)
        loops.append("scan" in str(traced.jaxpr))
        results.append(traced.lower().compile()(params))
    assert loops == [True, False]
    chex.assert_trees_all_close(*results, atol=1e-5)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [([1, 11], "id 11"), ([-1], "id -1"), ([0] * 9, "model.context"), ([], "1 to 8 tokens")],
)
def test_tokens_are_checked_on_the_host(tokens, message):
    params, model = build()
    with pytest.raises(jaxgpt.UserError, match=message):
        jaxgpt.gpt_apply(params, tokens, model)


@pytest.mark.parametrize("bad", [11, -1])
def test_under_jit_an_unknown_token_gives_nan(bad):
    params, model = build()
    assert np.isnan(apply(params, np.array([1, bad]), model)).all()
