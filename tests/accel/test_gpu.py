"""Checks that only a GPU can make. experiments/benchmark/gpu.py runs them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpt
from jaxgpt.accel import attention, kernels
from jaxgpt.model.attention import attend
from jaxgpt.model.layers import causal_view

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("length", "head_size"), [(16, 16), (256, 64)])
def test_cudnn_attention_equals_the_plain_path(packed, length, head_size, dropout):
    q, k, v, weights = jax.random.normal(
        jax.random.key(0), (4, 2, 3, length, head_size), jnp.bfloat16
    )
    segments = jnp.arange(length)[None] // jnp.array([[5], [11]]) if packed else None
    view = causal_view(length, segments)
    if dropout:
        view = view._replace(rngs=jax.random.split(jax.random.key(1), len(q)))
    own = jaxgpt.preset(model={"dropout": dropout}).model
    model = kernels.accelerated(own, length, packed)
    assert attention.fused_kernel(q, packed, bool(dropout)) is attention.cudnn

    def outputs(rule):
        mixed, pullback = jax.vjp(rule, q, k, v)
        return jnp.stack([mixed, *pullback(weights)]).astype(jnp.float32)

    fused = jax.jit(lambda: outputs(lambda *qkv: attend(*qkv, view, model)))()
    plain = jax.jit(lambda: outputs(lambda *qkv: attend(*qkv, view, own)))()
    np.testing.assert_allclose(fused, plain, atol=0.08, rtol=0.03)


def test_float32_is_float32():
    model = jaxgpt.preset("makemore").model
    params, tokens = jaxgpt.gpt_init(jax.random.key(0), model), np.arange(16)
    on_cpu = jaxgpt.gpt_apply(jax.device_put(params, jax.devices("cpu")[0]), tokens, model)
    np.testing.assert_allclose(jaxgpt.gpt_apply(params, tokens, model), on_cpu, atol=2e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_resumed_run_repeats_an_unbroken_one_exactly(dtype):
    config = jaxgpt.preset("makemore", model={"layers": 2}, train={"steps": 50, "dtype": dtype})
    whole = jaxgpt.train(config, "whole")
    jax.clear_caches()
    jaxgpt.train(config, "parts", stop_at=20)
    assert jaxgpt.train(config, "parts").metrics == whole.metrics
    assert whole.valid_loss < 3


def test_a_bfloat16_cohort_trains():
    settings = {"model.layers": 1, "train.steps": 50, "train.dtype": "bfloat16"}
    study = jaxgpt.sweep(preset="makemore", set=settings, seeds=4, report=False)
    assert study.best.valid_loss < 3
