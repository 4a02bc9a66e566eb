"""The coordinate check: under muP, a few steps move each activation alike at every width."""

import jax
import numpy as np
import pytest

import jaxgpt

RATES = {"adamw": 0.003, "muon": 0.01, "sgd": 0.02}


def movement(width, optimizer, mup):
    """The RMS change of the residual stream and of the logits over three steps."""
    model = {
        "width": width,
        "mup": mup,
        "layers": 1,
        "init": "fan_in",
        "norm_gain": False,
        "norm_bias": False,
    }
    config = jaxgpt.preset(
        "makemore", model=model, optim={"name": optimizer, "lr": RATES[optimizer]}
    )
    tokens = np.random.default_rng(0).integers(8, size=(8, 17))
    batch = jaxgpt.Batch(tokens[:, :-1], tokens[:, 1:])

    @jax.jit
    def activations(params):
        logits, captured = jaxgpt.gpt_apply(params, batch.inputs, config.model, capture=True)
        return captured["residual"], logits

    state = jaxgpt.init_state(config)
    before = activations(state.params)
    for _ in range(3):
        state, _ = jaxgpt.train_step(state, batch)
    return np.array(
        [
            np.sqrt(np.mean((a - b) ** 2))
            for a, b in zip(activations(state.params), before, strict=True)
        ]
    )


@pytest.mark.parametrize("optimizer", RATES)
def test_updates_do_not_grow_with_width(optimizer):
    growth = movement(512, optimizer, mup=True) / movement(64, optimizer, mup=True)
    assert ((growth > 0.6) & (growth < 1.5)).all(), growth


def test_without_mup_they_do():
    assert (movement(512, "adamw", mup=False) / movement(64, "adamw", mup=False)).min() > 2.5
