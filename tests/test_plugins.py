import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgpt


def mlp_specs(model):
    return {
        "mix": jaxgpt.linear_spec(model, model.width, model.width),
        "scale": jaxgpt.Spec((1,), "gain"),
    }


def mlp(p, x, model):
    return jnp.tanh(jaxgpt.linear(p["mix"], x)) * p["scale"][0]


def sigmoid_attention(q, k, v, mask):
    return jnp.where(mask, jax.nn.sigmoid(q @ k.mT), 0) @ v


@pytest.fixture(scope="module", autouse=True)
def registered():
    jaxgpt.register_activation("mine", jnp.sin)
    jaxgpt.register_norm("mine", jnp.tanh)
    jaxgpt.register_mlp("mine", mlp_specs, mlp)
    jaxgpt.register_attention("mine", sigmoid_attention)
    jaxgpt.register_optimizer("mine", lambda optim: optax.rmsprop(optim.lr, optim.b1))


@pytest.mark.parametrize(
    "key", ["model.activation", "model.norm", "model.mlp", "model.attention", "optim.name"]
)
def test_a_part_is_used_and_trains_and_samples(key):
    base = jaxgpt.preset("microgpt", {"train.steps": 150})
    run = jaxgpt.train(jaxgpt.override(base, {key: "mine"}), "run")
    assert run.valid_loss < 2.9
    assert run.valid_loss != jaxgpt.train(base, "base").valid_loss
    [sample] = run.sample(count=1, temperature=1)
    ids = np.array([run.tokenizer.boundary, *sample.tokens])
    probs = jax.nn.softmax(jaxgpt.gpt_apply(run.params, ids[:-1], run.config.model))
    np.testing.assert_allclose(
        sample.probabilities, probs[np.arange(len(ids) - 1), ids[1:]], atol=1e-5
    )


def test_a_rule_equal_to_softmax_gets_the_same_dropout():
    jaxgpt.register_attention(
        "same", lambda q, k, v, mask: jax.nn.softmax(q @ k.mT / q.shape[-1] ** 0.5, where=mask) @ v
    )
    models = [
        jaxgpt.preset(model={"attention": a, "dropout": 0.3}).model for a in ("softmax", "same")
    ]
    key, tokens = jax.random.key(0), np.arange(9)
    params = jaxgpt.gpt_init(key, models[0])
    np.testing.assert_allclose(
        *(jaxgpt.gpt_apply(params, tokens, m, key=key) for m in models), atol=1e-5
    )


def test_an_update_that_is_not_finite_is_not_applied():
    jaxgpt.register_optimizer("broken", lambda optim: optax.scale(np.nan))
    run = jaxgpt.train(jaxgpt.preset("microgpt", {"optim.name": "broken"}), "run")
    assert (run.status, run.step) == ("diverged", 0)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(run.params))


def test_built_in_names_cannot_be_taken():
    with pytest.raises(jaxgpt.UserError, match="built in"):
        jaxgpt.register_activation("relu", jnp.sin)


def test_a_run_never_imports_its_plugin_and_notices_a_changed_one(cli):
    source = "import jaxgpt\njaxgpt.register_activation('idea', lambda x: x * x * {})\n"
    train = ("train", "--plugin", "idea.py", "--model.activation", "idea", "--out", "run")
    Path("idea.py").write_text(source.format(0.5))
    assert cli(*train, "--stop-at", 5).status == 0
    fresh = subprocess.run(
        [sys.executable, "-m", "jaxgpt", "sample", "run"], capture_output=True, text=True
    )
    assert fresh.returncode == 1
    assert "--plugin" in fresh.stderr
    Path("idea.py").write_text(source.format(0.25))
    assert "plugin's code has changed" in cli(*train).err
    Path("idea.py").write_text("# Only a comment is new.\n" + source.format(0.5))
    assert cli(*train, "--stop-at", 9, "--train.remat", "--json").json["step"] == 9
