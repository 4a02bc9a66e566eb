"""One step: the loss, the optimizers and the schedules."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgpt
from jaxgpt.model.specs import is_spec
from jaxgpt.training.loss import LOSSES
from jaxgpt.training.optimizers import OPTIMIZERS
from jaxgpt.training.schedules import SCHEDULES, learning_rate

MODEL = {"vocab_size": 7, "width": 8, "heads": 2, "context": 8, "norm_gain": True, "mlp_bias": True}
BATCH = jaxgpt.Batch(
    np.array([[6, 1, 2, 3, 4], [6, 5, 0, 0, 0]]), np.array([[1, 2, 3, 4, 6], [5, 6, -1, -1, -1]])
)

gradient = jax.jit(jax.grad(jaxgpt.gpt_loss), static_argnums=2)


def configure(**optim):
    return jaxgpt.preset(model=MODEL, optim={"schedule": "constant"} | optim)


def take(config, steps=1):
    """The parameters before and after some steps, and each step's metrics."""
    state, history = jaxgpt.init_state(config), []
    before = jax.device_get(state.params)
    for _ in range(steps):
        state, metrics = jaxgpt.train_step(state, BATCH)
        history.append(metrics)
    return before, jax.device_get(state.params), jax.device_get(history)


def movement(**optim):
    before, after, _ = take(configure(**optim))
    return jax.tree.map(np.subtract, after, before)


def test_the_loss_is_the_mean_over_real_tokens_before_the_update():
    config = configure()
    params, _, [metrics] = take(config)
    logits = jax.jit(jaxgpt.gpt_apply, static_argnums=2)(params, BATCH.inputs, config.model)
    real = BATCH.targets >= 0
    logits = np.asarray(logits)[real]
    losses = np.log(np.exp(logits).sum(-1)) - logits[range(7), BATCH.targets[real]]
    assert (metrics.loss, metrics.tokens) == (pytest.approx(losses.mean(), abs=1e-6), 7)


@pytest.mark.parametrize("name", sorted(OPTIMIZERS.built_in))
def test_every_optimizer_learns_scales_by_role_and_decays_only_matrices(name):
    *_, history = take(configure(name=name, lr=0.1 if name == "sgd" else 0.01), steps=40)
    assert history[-1].loss < history[0].loss / 2

    plain = movement(name=name)
    scaled = movement(name=name, embedding_lr_scale=2, output_lr_scale=3, vector_lr_scale=4)
    decayed = movement(name=name, weight_decay=0.5)
    factors = {"hidden": 1, "embedding": 2, "output": 3, "gain": 4, "bias": 4}

    def check(plain, scaled, decayed, spec):
        np.testing.assert_allclose(scaled, factors[spec.role] * plain, atol=1e-6)
        assert np.array_equal(decayed, plain) == (spec.role in ("gain", "bias"))

    jax.tree.map(check, plain, scaled, decayed, jaxgpt.gpt_specs(configure().model))


def test_clipping_shortens_only_a_long_gradient():
    def length(clip):
        leaves = jax.tree.leaves(movement(name="sgd", lr=1, clip=clip))
        return np.linalg.norm(np.concatenate(leaves, axis=None))

    assert length(0.01) == pytest.approx(0.01, rel=1e-3)
    assert length(1000) == length(0) > 0.1


def assert_equals_optax(config, optimizer):
    params, ours, _ = take(config, steps=5)

    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(gradient(params, BATCH, config.model), state, params)
        return optax.apply_updates(params, updates), state

    state = jax.jit(optimizer.init)(params)
    for _ in range(5):
        params, state = step(params, state)
    chex.assert_trees_all_close(ours, params, atol=1e-5)


def by_role(function):
    specs = jaxgpt.gpt_specs(configure().model)
    return jax.tree.map(lambda spec: function(spec.role), specs, is_leaf=is_spec)


def test_adamw_with_clipping_equals_plain_optax():
    config = configure(name="adamw", b1=0.8, b2=0.9, eps=1e-3, weight_decay=0.3, clip=0.5)
    mask = by_role(lambda role: role not in ("gain", "bias"))
    adamw = optax.adamw(0.01, 0.8, 0.9, 1e-3, weight_decay=0.3, mask=mask)
    assert_equals_optax(config, optax.chain(optax.clip_by_global_norm(0.5), adamw))


@pytest.mark.parametrize("given", [{}, {"nesterov": True}], ids=["Adam", "NAdam"])
def test_muon_takes_the_hidden_matrices_and_adam_the_rest(given):
    axes = optax.contrib.MuonDimensionNumbers(-2, -1)
    muon = optax.contrib.muon(
        0.01, eps=1e-3, muon_weight_dimension_numbers=lambda p: jax.tree.map(lambda _: axes, p)
    )
    rules = {True: muon, False: optax.adam(0.01, 0.85, 0.99, 1e-3, **given)}
    optimizer = optax.partition(rules, by_role(lambda role: role == "hidden"))
    with jax.numpy_rank_promotion("allow"):
        assert_equals_optax(configure(name="muon", eps=1e-3, **given), optimizer)


def test_bfloat16_keeps_parameters_and_moments_in_float32():
    state = jaxgpt.init_state(jaxgpt.override(configure(), {"train.dtype": "bfloat16"}))
    state, metrics = jaxgpt.train_step(state, BATCH)
    kinds = {leaf.dtype.name for leaf in jax.tree.leaves((state.params, state.optimizer))}
    assert kinds <= {"float32", "int32"}
    assert 0 < abs(float(metrics.loss) - take(configure())[2][0].loss) < 0.02


def test_dropout_differs_from_step_to_step():
    *_, history = take(jaxgpt.override(configure(lr=0), {"model.dropout": 0.5}), steps=3)
    assert len({float(metrics.loss) for metrics in history}) == 3


RATES = {  # At a quarter and at three quarters of the way from the peak to the end.
    "constant": (1, 1),
    "linear": (0.775, 0.325),
    "cosine": (0.868198, 0.231802),
    "wsd": (1, 0.6625),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_first_peak_and_last_rate(name):
    optim = configure(schedule=name, lr=1, warmup=10, final_ratio=0.1).optim
    rates = np.asarray(jax.jit(learning_rate, static_argnums=0)(optim, np.arange(410), 410))
    assert rates[:11] == pytest.approx([*np.arange(1, 11) / 10, 1])
    assert rates[[110, 310]] == pytest.approx(RATES[name], abs=1e-5)
    assert rates[-1] == pytest.approx(1 if name == "constant" else 0.1, abs=0.006)
    assert (np.diff(rates[10:]) <= 0).all()


def test_the_logged_rate_is_the_applied_one():
    config = configure(name="sgd", lr=1, warmup=4)
    before, after, [metrics] = take(config)
    assert metrics.lr == 0.25
    slope = np.asarray(gradient(before, BATCH, config.model)["token"])
    np.testing.assert_allclose(before["token"] - after["token"], 0.25 * slope, atol=1e-6)


def test_a_step_that_is_not_finite_changes_nothing():
    config = configure(lr=1e30)
    _, after_one, _ = take(config)
    _, after_four, history = take(config, steps=4)
    assert not np.isfinite(history[1].loss)
    chex.assert_trees_all_equal(after_four, after_one)


def test_an_update_that_overflows_is_not_applied():
    _, after, _ = take(configure(name="adamw", lr=100, weight_decay=1e38))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(after))


@pytest.mark.parametrize("function", [jaxgpt.gpt_loss, jax.jit(jaxgpt.gpt_loss)])
def test_any_negative_target_is_not_scored(function):
    params, _, [metrics] = take(configure())
    batch = BATCH._replace(targets=np.where(BATCH.targets < 0, -100, BATCH.targets))
    assert function(params, batch, configure().model) == pytest.approx(metrics.loss, abs=1e-6)


def test_the_precise_loss_keeps_its_gradient_when_the_answer_is_certain():
    logits, target = np.array([[1, 3, 0], [30, 2, 1]], np.float32), np.zeros(2, int)
    others = np.exp(logits[:, 1:] - logits[:, :1], dtype=float).sum(-1)
    loss = LOSSES["precise_cross_entropy"].apply
    np.testing.assert_allclose(loss(logits, target), np.log1p(others), rtol=1e-5)
    slope = jax.grad(lambda x: loss(x, target).sum())(logits)
    np.testing.assert_allclose(slope[:, 0], -others / (1 + others), rtol=1e-5)


def test_a_batch_with_nothing_to_score_is_no_divergence_and_moves_no_weight():
    before, _ = jaxgpt.train_step(jaxgpt.init_state(configure()), BATCH)
    after, metrics = jaxgpt.train_step(before, BATCH._replace(targets=np.full((2, 5), -1)))
    assert (after.diverged, after.step, metrics.loss, metrics.tokens) == (False, 2, 0, 0)
    chex.assert_trees_all_equal(after.params, before.params)


def test_a_pass_of_padding_does_not_spoil_a_term_that_is_a_mean():
    def mlp(p, x, model, scored):
        return x, jnp.square(x - x[..., 0].mean(where=scored)).mean()

    jaxgpt.register_mlp("mean", lambda model: {}, mlp)
    state = jaxgpt.init_state(jaxgpt.override(configure(), model={"mlp": "mean"}))
    assert not jaxgpt.train_step(state, BATCH._replace(targets=np.full((2, 5), -1)))[0].diverged


def test_under_jit_an_unknown_target_gives_no_loss():
    bad = BATCH._replace(targets=BATCH.inputs + 1)
    assert np.isnan(jax.jit(jaxgpt.gpt_loss)(take(configure())[0], bad, configure().model))


def test_targets_are_checked_on_the_host():
    with pytest.raises(jaxgpt.UserError, match="id 7"):
        jaxgpt.train_step(jaxgpt.init_state(configure()), BATCH._replace(targets=BATCH.inputs + 1))


def test_parameters_of_another_model_are_refused():
    longer = jaxgpt.gpt_init(jax.random.key(0), jaxgpt.preset(model={"context": 37}).model)
    with pytest.raises(jaxgpt.UserError, match="shapes"):
        jaxgpt.init_state(jaxgpt.preset(), longer)
