"""Stored work is used again only if today's code would compute the same."""

import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxgpt
from jaxgpt.data.tasks import table
from jaxgpt.engine import replay
from jaxgpt.studies import jobs

TINY = {"model.width": 8, "model.heads": 1, "model.context": 4, "train.steps": 20}
K = 1.0


def scaled(x):
    return K * jax.nn.relu(x)


@pytest.fixture
def config():
    jaxgpt.register_activation("scaled", scaled)
    return jaxgpt.preset("microgpt", TINY, model={"activation": "scaled"})


def sweep(**settings):
    return jaxgpt.sweep(out="study", set=TINY | settings, seeds=1, report=False)


def test_a_plugin_that_reads_a_global_follows_it(config, monkeypatch):
    first = jaxgpt.train(config, "first")
    monkeypatch.setitem(globals(), "K", 0.0)
    assert jaxgpt.train(config).valid_loss != first.valid_loss
    assert first.evaluate().loss == first.valid_loss
    for use in lambda: jaxgpt.load("first"), lambda: jaxgpt.train(config, "first"):
        with pytest.raises(jaxgpt.UserError, match=r"has changed \(model.activation 'scaled'\)"):
            use()


def test_a_run_in_hand_keeps_its_plugin_when_the_name_is_taken_again(config):
    run = jaxgpt.train(config)
    samples = run.sample()
    jaxgpt.register_activation("scaled", jnp.cos)
    assert (run.evaluate().loss, run.sample()) == (run.valid_loss, samples)


def test_a_run_in_hand_refuses_a_plugin_whose_helper_has_changed(config):
    factor = [1.0]
    jaxgpt.register_activation("scaled", lambda x: factor[0] * jax.nn.relu(x))
    run = jaxgpt.train(config)
    factor[0] = 0.0
    with pytest.raises(jaxgpt.UserError, match="has changed"):
        run.evaluate()


def test_a_plugin_that_is_only_restated_goes_on(config):
    jaxgpt.train(config, "run", stop_at=10)
    jaxgpt.register_activation("scaled", lambda x: jax.nn.relu(3 * x) / 3)
    assert jaxgpt.load("run").step == 10
    assert jaxgpt.train(config, "run").status == "ok"


def test_a_study_retrains_after_an_edit_and_has_the_old_results_when_it_is_undone(
    config, monkeypatch
):
    first = sweep(**{"model.activation": "scaled"})
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "K", 0.0)
        edited = sweep(**{"model.activation": "scaled"})
    assert edited.trained == 1 and edited.best.valid_loss != first.best.valid_loss
    undone = sweep(**{"model.activation": "scaled"})
    assert (undone.trained, undone.results) == (0, first.results)


def test_another_kind_of_random_numbers_retrains_and_an_upgrade_does_not(monkeypatch):
    sweep()
    monkeypatch.setattr(replay, "IMPORTED", "another release")
    assert sweep().trained == 0
    with jax.threefry_partitionable(False):
        assert sweep().trained == 1


@pytest.mark.parametrize(
    ("file", "old", "new", "trained"),
    [
        ("model/attention.py", "* q.shape[-1] ** -0.5", "/ q.shape[-1] ** 0.5 * 3 / 3", 0),
        ("model/attention.py", "* q.shape[-1] ** -0.5", "* q.shape[-1] ** -0.6", 1),
        ("training/schedules.py", "optim: 1 - progress", "optim: 1 - progress**2", 1),
    ],
    ids=["rounding", "the model", "the schedule"],
)
def test_an_edit_to_the_source(file, old, new, trained):
    sweep()
    shutil.copytree(Path(jaxgpt.__file__).parent, "jaxgpt")
    source = Path("jaxgpt", file)
    assert old in source.read_text()
    source.write_text(source.read_text().replace(old, new))
    again = f"sweep(out='study', set={TINY}, seeds=1, report=False)"
    script = f"import jaxgpt; jaxgpt.enable_cache(); print(jaxgpt.{again}.trained)"
    assert int(subprocess.check_output([sys.executable, "-c", script])) == trained


def test_the_hash_covers_nested_packages_such_as_the_tasks():
    assert Path(table.__file__) in replay.SOURCES


def test_an_edit_to_a_default_setting_retrains(monkeypatch):
    first = sweep()
    # What an edit of the schema does: another rate, which now counts as the default.
    monkeypatch.setitem(jobs.DEFAULTS, "optim.lr", 0.001)
    assert sweep(**{"optim.lr": 0.001}).trained == 1
    assert sweep(**{"optim.lr": 0.01}).results[0].run == first.results[0].run


@pytest.mark.parametrize(("step", "upgraded"), [(5, True), (18, False)])
def test_an_edit_to_an_optimizer_that_acts_only_later_retrains(monkeypatch, step, upgraded):
    def sweep_with(factor):
        later = optax.scale_by_schedule(lambda count: jnp.where(count > step, factor, 1.0))
        jaxgpt.register_optimizer("later", lambda optim: optax.chain(optax.sgd(optim.lr), later))
        return sweep(**{"optim.name": "later"})

    sweep_with(1.0)
    if upgraded:
        monkeypatch.setattr(replay, "IMPORTED", "another release")
    assert sweep_with(0.5).trained == 1
