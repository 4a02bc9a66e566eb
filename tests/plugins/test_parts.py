import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgpt
from jaxgpt.model.layers import ACTIVATIONS
from jaxgpt.training.step import gradient

TOKENS = np.arange(16)
apply = jax.jit(jaxgpt.gpt_apply)


def softmax(q, k, v, mask):
    return jax.nn.softmax(q @ k.mT / q.shape[-1] ** 0.5, where=mask) @ v


def test_plugins_that_restate_built_in_parts_give_the_same_logits_under_dropout(tiny):
    def rms(x, norm_eps):
        return x / jnp.sqrt(jnp.square(x).mean(-1, keepdims=True) + norm_eps)

    def swiglu(x):
        gate, value = jnp.split(x, 2, -1)
        return jax.nn.silu(gate) * value

    jaxgpt.register_attention("same", softmax)
    jaxgpt.register_norm("same", rms)
    jaxgpt.register_activation("same", swiglu)
    jaxgpt.register_mlp("same", jaxgpt.dense_specs, jaxgpt.dense)
    jaxgpt.register_block("same", jaxgpt.block_spec, jaxgpt.transformer_block)
    config = tiny(model={"dropout": 0.3, "norm_eps": 0.1, "activation": "swiglu", "init_std": 0.3})
    parts = dict.fromkeys(["attention", "norm", "activation", "mlp", "block"], "same")
    key, models = jax.random.key(0), (config.model, jaxgpt.override(config, model=parts).model)
    params = jaxgpt.gpt_init(key, config.model)
    np.testing.assert_allclose(*(apply(params, TOKENS, m, key=key) for m in models), atol=1e-5)


def test_an_update_that_is_not_finite_is_not_applied(tiny):
    jaxgpt.register_optimizer("broken", lambda optim: optax.scale(np.nan))
    before = jaxgpt.init_state(tiny(optim={"name": "broken"}))
    after, _ = jaxgpt.train_step(before, jaxgpt.Batch(TOKENS, TOKENS))
    assert (after.diverged, after.step) == (True, 0)
    jax.tree.map(np.testing.assert_array_equal, after.params, before.params)


def test_a_run_never_imports_its_plugin(tiny, cli):
    jaxgpt.register_activation("idea", jnp.sin)
    jaxgpt.train(tiny(model={"activation": "idea"}), "run", stop_at=0)
    del ACTIVATIONS["idea"]
    outcome = cli("sample", "run")
    assert outcome.status == 1
    assert "--plugin" in outcome.err


def test_a_mixer_may_give_all_positions_when_only_the_last_are_scored(tiny):
    def mixer(p, x, view, model, cache):
        y, attended = jaxgpt.self_attention(p, x, view, model, cache)
        return y + x, attended

    block = functools.partial(jaxgpt.transformer_block, mixer=mixer)
    jaxgpt.register_block("skip", jaxgpt.block_spec, block)
    state = jaxgpt.init_state(tiny(model={"block": "skip"}))
    inputs, last = TOKENS[None, :8] % 5, TOKENS[None, :3] % 5
    targets = np.pad(last, ((0, 0), (5, 0)), constant_values=-1)
    whole, tail = (gradient(state, jaxgpt.Batch(inputs, own)).sums for own in (targets, last))
    np.testing.assert_allclose(tail["loss"], whole["loss"], rtol=1e-5)
