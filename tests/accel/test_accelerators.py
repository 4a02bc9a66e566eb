"""What can be shown of the accelerator paths on a CPU."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpt
from jaxgpt.accel import attention, cudnn, kernels, machine, placement
from jaxgpt.accel.programs import Program, Tuning
from jaxgpt.engine import replay
from jaxgpt.engine.evaluation import Evaluator
from jaxgpt.engine.progress import Progress
from jaxgpt.engine.trainer import Trainer
from jaxgpt.model import init
from jaxgpt.model.attention import softmax_attention
from jaxgpt.model.layers import causal_view
from jaxgpt.parts import pinned
from jaxgpt.sampling.decode import Request, by_layer, prefill, write_cached, write_uncached
from jaxgpt.sampling.pick import Picking
from jaxgpt.training.loss import Objective, total_loss

CONFIG = jaxgpt.preset(
    "makemore", model={"layers": 1, "width": 48}, train={"batch": 8, "steps": 60}
)


def gradient(batch, model=CONFIG.model, rngs=None, **objective):
    def loss(params):
        return total_loss(params, batch, model, Objective(**objective), rngs).prediction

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


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_the_fused_attention_call_equals_the_plain_path(case, patch, dropout):
    batch, shapes = case[0], []
    model = jaxgpt.override(CONFIG, model={"dropout": dropout}).model
    rngs = jax.random.split(jax.random.key(1), len(batch.inputs)) if dropout else None
    plain = gradient(batch, model, rngs)

    def kernel(q, *rest, **options):
        shapes.append(q.shape)
        return attention.cudnn(q, *rest, **options, attend=jax.nn.dot_product_attention)

    patch(machine, "platform", lambda: "gpu")
    patch(attention, "fused_kernel", lambda *_: kernel)
    np.testing.assert_allclose(gradient(batch, accelerated(batch, model), rngs), plain, atol=1e-4)
    assert shapes


@pytest.mark.parametrize("packed", [False, True])
def test_the_tpu_kernel_equals_the_plain_path_when_interpreted(packed):
    q, k, v, weights = jax.random.normal(jax.random.key(0), (4, 2, 2, 128, 64))
    segments = jnp.arange(128)[None] // jnp.array([[5], [50]]) if packed else None
    mask = causal_view(128, segments).mask

    def outputs(rule, mask):
        mixed, pullback = jax.vjp(lambda *qkv: rule(*qkv, mask), q, k, v)
        return jnp.stack([mixed, *pullback(weights)])

    kernel = functools.partial(attention.splash, interpret=True)
    fused = jax.jit(lambda: outputs(kernel, mask if packed else None))()
    np.testing.assert_allclose(fused, outputs(softmax_attention, mask), atol=1e-4)


@pytest.mark.parametrize("repeatable", [True, False])
def test_only_our_cudnn_gradients_are_marked_as_repeatable(patch, monkeypatch, repeatable):
    """XLA fails on a second layer whose mark differs from how the program is compiled."""
    patch(cudnn.library(), "check_cudnn_version", lambda: 91200)
    patch(cudnn.library(), "check_compute_capability", lambda wanted: float(wanted) <= 9)
    if not repeatable:
        monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_exclude_nondeterministic_ops=false")

    def marks(attend):
        pullback = jax.jit(jax.grad(lambda x: attend(x, x, x, mask=None, is_causal=True).sum()))
        traced = pullback.trace(jax.ShapeDtypeStruct((2, 16, 2, 16), jnp.bfloat16))
        return traced.lower(lowering_platforms=("cuda",)).as_text().count("force_deterministic")

    assert marks(cudnn.dot_product_attention) == repeatable
    assert marks(functools.partial(jax.nn.dot_product_attention, implementation="cudnn")) == 0


def test_attention_goes_without_a_kernel_that_is_refused(patch, caplog):
    """A CPU refuses cuDNN's kernel in every case."""
    patch(machine, "platform", lambda: "gpu")
    patch(attention, "has_cudnn", lambda: True)
    attention.compiles.cache_clear()
    q, k, v = jax.random.normal(jax.random.key(0), (3, 2, 2, 16, 16), jnp.bfloat16)
    mask = causal_view(16).mask
    with caplog.at_level("INFO", "jaxgpt"):
        mixed = attention.whole_rows(False, softmax_attention, q, k, v, mask)
    np.testing.assert_array_equal(mixed, softmax_attention(q, k, v, mask))
    assert "without fused attention" in caplog.text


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
        assert attention.is_softmax(rule, (2, 16, 16)) == expected


def test_a_kernel_does_not_stand_in_for_a_rule_that_drops_elsewhere():
    def elsewhere(q, k, v, mask, drop):
        return drop(softmax_attention(q, k, v, mask))

    with jax.numpy_rank_promotion("allow"):
        assert attention.is_softmax(softmax_attention, (2, 16, 16), dropout=True)
        assert not attention.is_softmax(elsewhere, (2, 16, 16), dropout=True)


def test_attention_in_blocks_equals_the_plain_path(case, patch):
    batch, plain = case
    patch(kernels, "LONG_ROW", 2)
    patch(attention, "LONG_ROW", 2)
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


def test_an_accelerators_way_of_training_changes_only_rounding(names, patch):
    """Its layers are listed, its products and scatters rewritten, its members scored together."""
    config = jaxgpt.preset("microgpt", model={"layers": 7}, train={"steps": 4, "batch": 4})

    def figures():
        trainer = Trainer([jaxgpt.override(config, seed=seed) for seed in (0, 1)], names)
        trainer.begin()
        losses = [stretch.metrics["loss"] for stretch in trainer.run(4)]
        return np.hstack([*losses, [[member.valid_loss] for member in trainer.progress]])

    plain = figures()
    patch(machine, "platform", lambda: "tpu")
    # On jax 0.10, the CPU's library gets some sums of products wrong.
    patch(Tuning, "options", lambda _: {"xla_cpu_experimental_ynn_fusion_type": ""})
    np.testing.assert_allclose(figures(), plain, atol=1e-4)


@pytest.mark.parametrize("target", ["cuda", "tpu"])
@pytest.mark.parametrize(("dtype", "optimizer"), [("float32", "muon"), ("bfloat16", "adamw")])
def test_the_step_and_the_sampler_lower_for_accelerators(names, patch, target, dtype, optimizer):
    patch(machine, "platform", lambda: "gpu" if target == "cuda" else "tpu")
    config = jaxgpt.override(CONFIG, train={"dtype": dtype}, optim={"name": optimizer})
    trainer, model = Trainer([config], names), config.model
    assert any("gpu" in name for name in trainer.tuning.options()) == (target == "cuda")
    params = jax.eval_shape(lambda p: by_layer(p, layers=1), trainer.shapes().params)
    caches = jax.eval_shape(lambda p: prefill(p, model, None, rows=2, span=16), params)
    picking = Picking.of(jaxgpt.preset(sample={"top_k": 3}).sample, model.vocab_size)
    ids, one = np.zeros((2, 16), np.int32), np.int32(1)
    draws, ends = np.zeros((4, 2), np.float32), ids[0, :1]
    request = Request(ids[:, 0], np.zeros(2, bool), draws, one, ends, picking)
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
        rounded = dtype == "bfloat16" and program == trainer.program
        assert rounded or all("HIGHEST" in line for line in products)


def test_a_large_model_drawn_a_parameter_at_a_time_gets_the_same_weights(patch):
    together = jaxgpt.gpt_init(jax.random.key(0), CONFIG.model)
    patch(init, "MAX_NOISE", 0)
    chex.assert_trees_all_close(jaxgpt.gpt_init(jax.random.key(0), CONFIG.model), together)


def test_a_run_scored_in_bfloat16_has_the_signature_of_float32(names):
    params = jaxgpt.gpt_init(jax.random.key(0), CONFIG.model)
    half, full = (Evaluator(names.valid, CONFIG.model, dtype=t) for t in ("bfloat16", "float32"))
    assert half(params)["loss"] != full(params)["loss"]
    signatures = [replay.sign(params, evaluator, Progress()).loss for evaluator in (half, full)]
    assert signatures[0] == pytest.approx(signatures[1], abs=1e-6)


def test_utilisation_is_given_only_for_a_known_device(monkeypatch):
    config = jaxgpt.override(CONFIG, train={"dtype": "bfloat16"})
    assert jaxgpt.train(config, "unknown").progress.utilisation is None
    monkeypatch.setitem(placement.PEAK_FLOPS, "cpu", 1e15)
    assert 0 < jaxgpt.train(config, "known").progress.utilisation < 0.01


def test_profile_writes_a_trace(cli, tmp_path):
    assert cli("train", "--train.steps", 5, "--profile", "--out", "run").status == 0
    assert list((tmp_path / "run/profile").rglob("*.xplane.pb"))
