"""What can be shown of the accelerator paths on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpt
from jaxgpt.accel import kernels, machine, placement
from jaxgpt.accel.programs import Program, Tuning
from jaxgpt.engine.trainer import Trainer
from jaxgpt.model.attention import softmax_attention
from jaxgpt.parts import pinned
from jaxgpt.sampling.decode import Request, by_layer, prefill, write_cached, write_uncached
from jaxgpt.sampling.pick import Picking
from jaxgpt.training.loss import Objective, total_loss

CONFIG = jaxgpt.preset(
    "makemore", model={"layers": 1, "width": 48}, train={"batch": 8, "steps": 60}
)


def gradient(batch, model=CONFIG.model, **objective):
    def loss(params):
        return total_loss(params, batch, model, Objective(**objective)).prediction

    result = jax.jit(jax.value_and_grad(loss))(jaxgpt.gpt_init(jax.random.key(0), CONFIG.model))
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(result)])


def accelerated(batch, model=CONFIG.model):
    return kernels.accelerated(pinned(model), batch.inputs.shape[1], batch.segments is not None)


@pytest.fixture(scope="module", params=["packed", "plain"])
def case(request, names):
    """A batch, and its loss and gradient on the plain path."""
    packed = next(jaxgpt.batches(CONFIG, names))
    batch = packed if request.param == "packed" else packed._replace(segments=None)
    return batch, gradient(batch)


def test_the_fused_attention_call_equals_the_plain_path(case, patch):
    (batch, plain), calls = case, []
    fused = jax.nn.dot_product_attention
    patch(machine, "platform", lambda: "gpu")
    patch(kernels, "fused_kernel", lambda q: "xla")
    patch(jax.nn, "dot_product_attention", lambda *a, **k: calls.append(k) or fused(*a, **k))
    np.testing.assert_allclose(gradient(batch, accelerated(batch)), plain, atol=1e-4)
    assert calls[-1]["implementation"] == "xla"


@pytest.mark.parametrize(
    ("expected", "rule"),
    [
        (True, softmax_attention),
        (True, lambda q, k, v, mask: jax.nn.softmax(q @ k.mT / 4, where=mask) @ v),
        (False, lambda q, k, v, mask: jax.nn.softmax(q @ k.mT / 5, where=mask) @ v),
        (False, lambda q, k, v, m: jax.nn.softmax(50 * jnp.tanh(q @ k.mT / 200), where=m) @ v),
    ],
    ids=["ours", "restated", "another scale", "capped"],
)
def test_a_kernel_stands_in_only_for_a_rule_that_is_softmax(expected, rule):
    with jax.numpy_rank_promotion("allow"):
        assert kernels.is_softmax(rule, 2, 16, 16) == expected


def test_attention_in_blocks_equals_the_plain_path(case, patch):
    batch, plain = case
    patch(kernels, "LONG_ROW", 2)
    blocks = gradient(batch, accelerated(batch))
    np.testing.assert_allclose(blocks, plain, atol=1e-4)
    assert (blocks != plain).any()


def test_rematerialisation_and_chunked_logits_change_only_rounding(case):
    batch, plain = case
    np.testing.assert_allclose(gradient(batch, remat=True, max_logits=500), plain, atol=1e-4)


def test_the_program_does_not_grow_with_depth_and_donates_its_state(names):
    configs = [jaxgpt.override(CONFIG, model={"layers": n}) for n in (12, 48)]
    texts = [Trainer([config], names).lowered().as_text() for config in configs]
    assert len(texts[0].splitlines()) == len(texts[1].splitlines())
    assert "aliasing_output" in texts[0] or "buffer_donor" in texts[0]


def test_bfloat16_learns_alike_and_keeps_float32_state(names):
    config = jaxgpt.override(CONFIG, train={"dtype": "bfloat16"})
    half, full = jaxgpt.train(config, "half"), jaxgpt.train(CONFIG, "full")
    assert 0 < abs(half.valid_loss - full.valid_loss) < 0.01
    batch = next(jaxgpt.batches(config, names))
    state, metrics = jax.eval_shape(jaxgpt.train_step, jaxgpt.init_state(config), batch)
    kinds = {leaf.dtype.name for leaf in jax.tree.leaves((state.params, state.optimizer, metrics))}
    assert kinds == {"float32", "int32"}


@pytest.mark.parametrize("target", ["cuda", "tpu"])
@pytest.mark.parametrize(("dtype", "optimizer"), [("float32", "muon"), ("bfloat16", "adamw")])
def test_the_step_and_the_sampler_lower_for_accelerators(names, patch, target, dtype, optimizer):
    patch(machine, "platform", lambda: "gpu" if target == "cuda" else "tpu")
    patch(kernels, "fused_kernel", lambda q: None)  # cuDNN lowers only where it is installed.
    config = jaxgpt.override(CONFIG, train={"dtype": dtype}, optim={"name": optimizer})
    trainer, model = Trainer([config], names), config.model
    assert trainer.tuning == Tuning()
    params = jax.eval_shape(lambda p: by_layer(p, layers=1), trainer.shapes().params)
    caches = jax.eval_shape(lambda p: prefill(p, model, None, rows=2, span=16), params)
    picking = Picking.of(jaxgpt.preset(sample={"top_k": 3}).sample, model.vocab_size)
    ids, one = np.zeros((2, 16), np.int32), np.int32(1)
    request = Request(ids[:, 0], np.zeros(2, bool), np.zeros((4, 2), np.float32), one, one, picking)
    programs = [
        (trainer.program, (trainer.shapes(), trainer.feed([0], 0, 1)), {"layout": trainer.layout}),
        (Program(write_cached, Tuning()), (params, model, caches, one, request), {}),
        (Program(write_uncached, Tuning()), (params, model, ids, None, request), {}),
    ]
    for program, arguments, static in programs:
        traced = program.jitted(*arguments, **static).trace(*arguments)
        text = traced.lower(lowering_platforms=(target,)).as_text()
        products = [line for line in text.splitlines() if "= stablehlo.dot_general" in line]
        assert products
        assert all("HIGHEST" in line for line in products)
        assert "optimization_barrier" not in text  # The CPU's rules are full of them.


def test_utilisation_is_given_only_for_a_known_device(monkeypatch):
    config = jaxgpt.override(CONFIG, train={"dtype": "bfloat16"})
    assert jaxgpt.train(config, "unknown").progress.utilisation is None
    monkeypatch.setitem(placement.PEAK_FLOPS, "cpu", 1e15)
    assert 0 < jaxgpt.train(config, "known").progress.utilisation < 0.01


def test_profile_writes_a_trace(cli, tmp_path):
    assert cli("train", "--train.steps", 5, "--profile", "--out", "run").status == 0
    assert list((tmp_path / "run/profile").rglob("*.xplane.pb"))
