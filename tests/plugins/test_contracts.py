"""A plugin's mistake is one line that names it, before anything is written."""

import math
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgpt

KEYS = {
    "activation": "model.activation",
    "norm": "model.norm",
    "attention": "model.attention",
    "mlp": "model.mlp",
    "block": "model.block",
    "optimizer": "optim.name",
    "loss": "train.loss",
    "metric": "train.log",
}
HERE = r"at line \d+ of .*test_contracts\.py"


def no_specs(model):
    return {}


def mlp(*extras):
    return no_specs, lambda p, x, model: (x, *(extra(x) for extra in extras))


MISTAKES = {
    "activation shape": (lambda x: x[..., :3], r"returns float32 of shape \(\d+, 16, 3\)"),
    "activation dtype": (lambda x: x > 0, "returns bool"),
    "activation none": (lambda x: None, "returns NoneType"),
    "activation exception": (lambda x: x * {}["gone"], f"fails {HERE}: KeyError"),
    "activation arguments": (lambda x, slope: x, "missing 1 required .* 'slope'"),
    "activation if": (lambda x, a: x if a > 0 else -x, f"uses a traced number in Python {HERE}"),
    "activation math": (lambda x, a: x * math.exp(a), f"uses a traced number in Python {HERE}"),
    "activation index": (lambda x, a: [x, -x][a.astype(int)], "uses a traced number"),
    "activation numpy": (lambda x: np.tanh(x), f"gives a traced array to NumPy {HERE}"),
    "norm shape": (lambda x: x.mean(-1), "must be a float array of shape"),
    "attention weights": (lambda q, k, v, mask: q @ k.mT, "must be a float array of shape"),
    "mlp specs": (lambda model: {"w": (8, 8)}, mlp()[1], "not a dict of jaxgpt.Spec"),
    "mlp role": (lambda model: {"w": jaxgpt.Spec((8,), "vector")}, mlp()[1], "role 'vector'"),
    "mlp flat matrix": (lambda model: {"w": jaxgpt.Spec((8,), "hidden")}, mlp()[1], "two axes"),
    "mlp term shape": (*mlp(lambda x: x), "as its term of the loss"),
    "mlp two terms": (*mlp(jnp.sum, lambda x: {"loss": x.sum()}), "two terms"),
    "mlp logs a float": (*mlp(lambda x: {"mine": 1.0}), "cannot log 'mine'"),
    "mlp logs a vector": (*mlp(lambda x: {"mine": x[0, 0]}), "cannot log 'mine'"),
    "mlp logs a column": (*mlp(lambda x: {"lr": x.sum()}), "cannot log 'lr'"),
    "mlp hides the keys": (*mlp(lambda x: {"keys": x}), "cannot log 'keys'"),
    "block list": (no_specs, lambda p, x, view, model: [x], "returns list"),
    "block drops its cache": (no_specs, lambda p, x, view, model, cache: x, "takes a cache"),
    "block cuts its tail": (no_specs, lambda p, x, view, model, tail: x[:, tail:], "with a tail"),
    "optimizer function": (lambda optim: optax.adam, "must be an optax optimizer"),
    "optimizer if": (lambda optim: optax.sgd(optim.lr or 1), "uses a traced number"),
    "loss mean": (lambda logits, targets: logits.mean(), "not a loss for each position"),
    "metric tree": (lambda step: step.grads, "returns dict"),
    "metric both": (lambda s: s.grads["token"].sum() + s.activations["keys"].sum(), "make it two"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_one_line_that_names_the_plugin(mistake, tiny):
    kind, (*functions, message) = mistake.split()[0], MISTAKES[mistake]
    options = {"a": 1.0} if "a" in functions[-1].__code__.co_varnames else None
    getattr(jaxgpt, f"register_{kind}")("faulty", *functions, options=options)
    with pytest.raises(jaxgpt.UserError, match=f"^{KEYS[kind]} 'faulty' .*{message}") as caught:
        jaxgpt.train(tiny({KEYS[kind]: "faulty"}), "run", stop_at=0)
    assert "\n" not in str(caught.value)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\nimport absent\n", "fails at line 2 of idea.py: ModuleNotFoundError"),
        ("x = 1\ndef f(:\n", r"SyntaxError: .*\(idea.py, line 2\)"),
    ],
)
def test_a_file_that_fails_is_one_line_that_names_it(source, message):
    Path("idea.py").write_text(source)
    with pytest.raises(jaxgpt.UserError, match=f"^the plugin file idea.py .*{message}"):
        jaxgpt.load_plugin("idea.py")


def test_built_in_names_cannot_be_taken():
    with pytest.raises(jaxgpt.UserError, match="built in"):
        jaxgpt.register_activation("relu", jnp.sin)


def test_a_metric_cannot_be_combined_in_an_unknown_way():
    with pytest.raises(jaxgpt.UserError, match="unknown over_passes 'sum'"):
        jaxgpt.register_metric("total", lambda s: s.activations["keys"].sum(), over_passes="sum")


@pytest.mark.parametrize("tokens", [10, range(10)])
def test_the_tokens_of_a_task_must_be_text(tokens):
    jaxgpt.register_task("numbers", lambda key, progress: (np.ones(1, int),) * 2, tokens)
    with pytest.raises(jaxgpt.UserError, match=r"^data\.task 'numbers' needs the text of each"):
        jaxgpt.load_dataset(jaxgpt.preset(data={"task": "numbers"}))
