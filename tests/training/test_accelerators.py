"""What can be shown of the accelerator paths on a CPU."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax.test_util import check_grads

import jaxgpt
from jaxgpt.accel.programs import Tuning, program
from jaxgpt.engine.trainer import Trainer
from jaxgpt.model import attention, backends
from jaxgpt.sampling.decode import Request, by_layer, prefill, write_cached, write_sliding
from jaxgpt.sampling.pick import Picking
from jaxgpt.training import loss, placement

CONFIG = jaxgpt.preset(
    "makemore", model={"layers": 2, "width": 32}, train={"batch": 8, "steps": 60}
)


@pytest.fixture(scope="module")
def dataset():
    return jaxgpt.load_dataset(CONFIG.data)


@pytest.fixture
def patch(monkeypatch):
    """Compiled programs must not outlive the choices that they were traced under."""

    def apply(*arguments):
        monkeypatch.setattr(*arguments)
        jax.clear_caches()

    yield apply
    jax.clear_caches()


def gradient(batch, **options):
    params = jaxgpt.gpt_init(jax.random.key(0), CONFIG.model)
    function = jax.value_and_grad(lambda p: loss.total_loss(p, batch, CONFIG.model, **options))
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(jax.jit(function)(params))])


@pytest.fixture(params=["packed", "plain"])
def batch(request, dataset):
    packed = next(jaxgpt.batches(CONFIG, dataset))
    return packed if request.param == "packed" else packed._replace(segments=None)


def test_the_fused_attention_call_equals_the_plain_path(batch, patch):
    plain, asked = gradient(batch), []
    patch(backends, "fused_kernel", lambda q: asked.append(q) or "xla")
    np.testing.assert_allclose(gradient(batch), plain, atol=1e-4)
    assert asked


def test_attention_in_blocks_equals_the_plain_path(batch, patch):
    plain = gradient(batch)
    patch(attention, "LONG_ROW", 2)
    blocks = gradient(batch)
    np.testing.assert_allclose(blocks, plain, atol=1e-4)
    assert (blocks != plain).any()


@pytest.mark.parametrize("both", [False, True])
@pytest.mark.parametrize(("leading", "columns"), [((), 2), ((), 5), ((2,), 2), ((2,), 5)])
def test_the_tangent_rule_of_matmul_is_that_of_a_plain_product(both, leading, columns):
    normal = np.random.default_rng(0).standard_normal
    a, b = normal((*leading, 4, 3), np.float32), normal((*leading, 3, columns), np.float32)
    product = functools.partial(backends.upright_matmul, both=both)
    check_grads(product, (a, b), order=2, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("inlined", ["sums", "products"])
def test_inlining_changes_only_rounding(batch, inlined):
    params = jaxgpt.gpt_init(jax.random.key(0), CONFIG.model)
    slope = program()(lambda p: jax.value_and_grad(loss.total_loss)(p, batch, CONFIG.model))
    chex.assert_trees_all_close(slope(Tuning(inlined))(params), slope(Tuning())(params), atol=1e-4)


@pytest.mark.parametrize("members", [1, 2])
def test_a_tiny_step_calls_no_library(dataset, members):
    """One transposed factor would send its product to Eigen, at several times the cost."""
    trainer = Trainer([jaxgpt.preset("microgpt")] * members, dataset)
    feed = trainer.feeder.feed(trainer.seeds, 0, 1)
    text = trainer.advance.lower(trainer.blank(), feed, trainer.layout).compile().as_text()
    contracted = re.findall(r"lhs_contracting_dims={(\d)}.*?rhs_contracting_dims={(\d)}", text)
    assert {int(left) - int(right) for left, right in contracted} == {1}
    assert "ynn_fusion" not in text


def test_products_are_written_out_only_at_row_lengths_that_compile(dataset):
    """On jax 0.10 a product such as [16, 16] @ [16, 28] compiles until memory runs out."""
    odd = {"vocab_size": 28, "width": 12, "heads": 2, "context": 7, "dropout": 0.1, "tied": True}
    config = jaxgpt.preset("microgpt", model=odd)
    trainer = Trainer([config], dataset)
    text = lowered(config, dataset).compile().as_text()
    results = re.findall(r"(\d+)\]\S* dot\(", text)
    assert set(map(int, results)) <= {8, 16, 32, 48}
    assert len(results) > 15
    muon = Trainer([jaxgpt.override(config, optim={"name": "muon"})], dataset)
    assert muon.advance is not trainer.advance


@given(arrays(np.float32, (3, 5), elements=st.floats(width=32, allow_nan=False)))
def test_the_maximum_through_integers_is_the_maximum(rows):
    with backends.INLINED("sums"):
        largest = backends.row_max(jnp.asarray(rows))
    np.testing.assert_array_equal(largest, rows.max(-1, keepdims=True))


def test_one_hot_lookups_equal_gathers(batch, patch):
    plain = gradient(batch)
    patch(backends, "platform", lambda: "tpu")
    np.testing.assert_allclose(gradient(batch), plain, atol=1e-4)


def test_rematerialisation_and_chunked_logits_change_only_rounding(batch, patch):
    plain = gradient(batch)
    np.testing.assert_allclose(gradient(batch, remat=True), plain, atol=1e-4)
    patch(loss, "most_logits", lambda: 500)
    np.testing.assert_allclose(gradient(batch), plain, atol=1e-4)


def working_bytes(model, rows, **options):
    ids = jax.ShapeDtypeStruct((rows, model.context), jnp.int32)
    params = jax.eval_shape(lambda: jaxgpt.gpt_init(jax.random.key(0), model))
    step = jax.jit(jax.grad(lambda p, batch: loss.total_loss(p, batch, model, **options)))
    return step.lower(params, jaxgpt.Batch(ids, ids)).compile().memory_analysis().temp_size_in_bytes


def test_a_large_vocabulary_never_holds_all_its_logits():
    model = jaxgpt.preset(model={"vocab_size": 50_000, "context": 256}).model
    assert working_bytes(model, 16) < 4 * 16 * 256 * 50_000 / 2


def test_rematerialisation_saves_memory():
    model = jaxgpt.preset(model={"layers": 12, "context": 128}).model
    assert working_bytes(model, 8, remat=True) < working_bytes(model, 8) / 3


def lowered(config, dataset):
    trainer = Trainer([config], dataset)
    return trainer.advance.lower(trainer.blank(), trainer.feeder.feed([0], 0, 1), trainer.layout)


def test_the_program_does_not_grow_with_depth_and_donates_its_state(dataset):
    texts = [
        lowered(jaxgpt.override(CONFIG, model={"layers": n}), dataset).as_text() for n in (12, 48)
    ]
    assert len(texts[0].splitlines()) == len(texts[1].splitlines())
    assert "aliasing_output" in texts[0] or "buffer_donor" in texts[0]


def test_bfloat16_learns_alike_and_keeps_float32_state(dataset):
    config = jaxgpt.override(CONFIG, train={"dtype": "bfloat16"})
    half, full = jaxgpt.train(config, "half"), jaxgpt.train(CONFIG, "full")
    assert 0 < abs(half.valid_loss - full.valid_loss) < 0.01
    state, metrics = jaxgpt.train_step(
        jaxgpt.init_state(config), next(jaxgpt.batches(config, dataset))
    )
    kinds = {leaf.dtype.name for leaf in jax.tree.leaves((state.params, state.optimizer, metrics))}
    assert kinds == {"float32", "int32"}


@pytest.mark.parametrize("target", ["cuda", "tpu"])
@pytest.mark.parametrize(("dtype", "optimizer"), [("float32", "muon"), ("bfloat16", "adamw")])
def test_the_step_and_the_sampler_lower_for_accelerators(dataset, patch, target, dtype, optimizer):
    patch(backends, "platform", lambda: "gpu" if target == "cuda" else "tpu")
    patch(backends, "fused_kernel", lambda q: None)  # cuDNN lowers only where it is installed.
    config = jaxgpt.override(CONFIG, train={"dtype": dtype}, optim={"name": optimizer})
    trainer, model = Trainer([config], dataset), config.model
    params = jax.eval_shape(by_layer, trainer.blank().params)
    caches = jax.eval_shape(lambda p: prefill(p, None, 2, 16, model), params)
    picking = Picking.of(jaxgpt.preset(sample={"top_k": 3}).sample, model.vocab_size)
    ids, one = np.zeros((2, 16), np.int32), np.int32(1)
    request = Request(ids[:, 0], np.zeros(2, bool), np.zeros((4, 2), np.float32), one, one, picking)
    programs = [
        (trainer.advance, trainer.blank(), trainer.feeder.feed([0], 0, 1), trainer.layout),
        (write_cached(Tuning()), params, caches, one, request, model),
        (write_sliding(Tuning()), params, ids, request, model),
    ]
    for function, *arguments in programs:
        text = jax.export.export(function, platforms=[target])(*arguments).mlir_module()
        products = [
            line for line in text.splitlines() if "dot_general" in line and " = stablehlo" in line
        ]
        assert products
        assert all("HIGHEST" in line for line in products)


def test_utilisation_is_given_only_for_a_known_device(monkeypatch):
    config = jaxgpt.override(CONFIG, train={"dtype": "bfloat16"})
    assert jaxgpt.train(config, "unknown").progress.utilisation is None
    monkeypatch.setitem(placement.PEAK_FLOPS, "cpu", 1e15)
    assert 0 < jaxgpt.train(config, "known").progress.utilisation < 0.01


def test_profile_writes_a_trace(cli, tmp_path):
    assert cli("train", "--train.steps", 5, "--profile", "--out", "run").status == 0
    assert list((tmp_path / "run/profile").rglob("*.xplane.pb"))
