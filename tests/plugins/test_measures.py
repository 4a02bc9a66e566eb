"""What the engine records for a plugin's loss, terms and metrics, against a loop by hand."""

import functools
import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import log_softmax

import jaxgpt
from jaxgpt.data.batches import pad

# The first and the last have no dropout, so the loop by hand can follow them.
POINTS = [
    {
        "options.pull": 0.25 - i / 20,
        "options.penalty": 0.5 + i / 10,
        "model.init_std": 0.3 - i / 100,
        "model.dropout": i % 9 / 20,
    }
    for i in range(10)
]


@jax.jit
@functools.partial(jax.value_and_grad, has_aux=True)
def objective(params, batch, model, pull, penalty):
    logits, seen = jaxgpt.gpt_apply(
        params, batch.inputs, model, segments=batch.segments, capture=True
    )
    scored = batch.targets >= 0
    plain = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets * scored)
    extra = penalty * jnp.square(seen["branch"]).mean(-1).sum(0).mean(where=scored)
    return (plain + pull * logits[..., 0]).mean(where=scored) + extra, (extra, seen)


def norm(tree):
    return np.sqrt(sum(np.square(leaf).sum() for leaf in jax.tree.leaves(tree)))


@functools.cache
def by_hand(config):
    """Each column over the steps of clipped SGD."""
    dataset, options = jaxgpt.load_dataset(config.data), config.options
    model = jaxgpt.override(config, model={"vocab_size": dataset.tokenizer.vocab_size}).model
    params, rows = jax.device_get(jaxgpt.gpt_init(jax.random.key(config.seed), model)), []
    for batch in jaxgpt.batches(config, dataset):
        batch = pad(batch, config.train.batch)  # One shape, so one compilation.
        result = objective(params, batch, model, options["pull"], options["penalty"])
        (loss, (extra, seen)), grads = jax.device_get(result)
        assert norm(grads) > config.optim.clip
        rate, scored = config.optim.lr * config.optim.clip / norm(grads), batch.targets >= 0
        visible = np.tril(batch.segments[:, :, None] == batch.segments[:, None]) & scored[..., None]
        scores = seen["queries"] @ seen["keys"].mT / model.head_size**0.5
        rows.append(
            {
                "loss": loss,
                "extra_loss": extra,
                "branch_mean": seen["branch"][:, scored].mean(),
                "token_grad": np.abs(grads["token"]).sum(),
                "peak": seen["residual"][:, scored].max(),
                "grad_norm": norm(grads),
                "weight_norm": norm(params),
                "update_ratio": rate * norm(grads) / norm(params),
                "activation_rms": np.sqrt(np.square(seen["residual"][-1, scored]).mean(-1)).mean(),
                "max_attention_logit": scores.max((0, 2))[visible].max(),
            }
        )
        params = jax.tree.map(lambda p, g, rate=rate: p - rate * g, params, grads)
    return {name: [row[name] for row in rows] for name in rows[0]}


@pytest.fixture(scope="module")
def run(instrumented, tmp_path_factory):
    return jaxgpt.train(instrumented, tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def accumulated(instrumented, tmp_path_factory):
    config = jaxgpt.override(instrumented, train={"accumulate": 4})
    return jaxgpt.train(config, tmp_path_factory.mktemp("accumulated"))


@pytest.fixture(scope="module")
def study(instrumented, sweep_together, tmp_path_factory):
    return sweep_together(instrumented, tmp_path_factory.mktemp("study"), points=POINTS)


@pytest.mark.parametrize("trained", ["run", "accumulated"])
def test_a_run_records_the_right_values(trained, instrumented, request):
    rows = request.getfixturevalue(trained).metrics
    for name, expected in by_hand(jaxgpt.override(instrumented, POINTS[0])).items():
        np.testing.assert_allclose([row[name] for row in rows], expected, 1e-4, 1e-6, err_msg=name)


@pytest.mark.parametrize("index", [0, 9])
def test_each_member_of_a_cohort_records_its_own_values(index, instrumented, study):
    result = study.results[index]
    with np.load(Path(study.path, "cohorts", result.cohort, "curves.npz")) as curves:
        for name, expected in by_hand(jaxgpt.override(instrumented, POINTS[index])).items():
            np.testing.assert_allclose(
                curves[name][result.member], expected, 1e-4, 1e-6, err_msg=name
            )


def test_ten_values_are_one_cohort_and_ten_more_compile_nothing(
    instrumented, study, sweep_together, caplog
):
    assert len({result.cohort for result in study.results}) == 1
    assert len({result.valid_loss for result in study.results}) == 10
    points = [POINTS[9] | {"model.dropout": (i + 1) / 30} for i in range(10)]
    jax.config.update("jax_log_compiles", True)  # The context manager holds for one thread.
    try:
        more = sweep_together(instrumented, "more", points=points)
        assert "XLA compilation" not in caplog.text
        jax.jit(lambda x: x)(0)
        assert "XLA compilation" in caplog.text
    finally:
        jax.config.update("jax_log_compiles", False)
    assert len({result.valid_loss for result in more.results}) == 10


def test_the_objective_changes_training_while_validation_is_plain_cross_entropy(run, instrumented):
    valid = jaxgpt.load_dataset(run.config.data).valid
    documents = [valid.tokens[a : b + 1] for a, b in itertools.pairwise(valid.boundaries)]
    ids = np.array([np.pad(d.astype(int), (0, 17 - len(d)), constant_values=-1) for d in documents])
    logits = jax.jit(jaxgpt.gpt_apply)(run.params, np.maximum(ids[:, :-1], 0), run.model)
    picked = np.take_along_axis(log_softmax(logits, -1), ids[:, 1:, None], -1)[ids[:, 1:] >= 0]
    assert run.valid_loss == pytest.approx(-picked.mean(), abs=1e-5)
    plain = jaxgpt.train(jaxgpt.override(instrumented, options={"pull": 0.0}), "plain")
    assert abs(plain.valid_loss - run.valid_loss) > 1e-4
