"""Training, stopping, resuming and loading a run."""

import json
import os
import shutil
import signal
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

import jaxgpt

TREES = "oak ash elm fir yew pine birch cedar maple rowan alder hazel larch willow poplar spruce"
BASE = {
    "data": {"path": "trees.txt", "valid": 0.3},
    "model": {"width": 8, "heads": 2},
    "train": {"steps": 60, "eval_every": 10},
}
KINDS = {
    "lines": {},
    "best": {"train.keep": "best", "optim.lr": 0.05},
    "stream with dropout": {"data.mode": "stream", "train.batch": 2, "model.dropout": 0.1},
    "long lines, packed, muon": {"model.context": 4, "train.batch": 5, "optim.name": "muon"},
}


@pytest.fixture(autouse=True)
def trees(scratch):
    Path("trees.txt").write_text(TREES.replace(" ", "\n"))


def configure(changes=None):
    return jaxgpt.override(jaxgpt.preset("microgpt", BASE), changes)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_same(run, other):
    chex.assert_trees_all_equal(jax.device_get(run.params), jax.device_get(other.params))
    for name in "metrics", "status", "step", "train_loss", "valid_loss":
        assert getattr(run, name) == getattr(other, name)
    assert run.progress.tokens == other.progress.tokens


@pytest.mark.parametrize("changes", KINDS.values(), ids=KINDS)
def test_a_resumed_run_equals_an_unbroken_one(changes):
    config = configure(changes)
    for step in 0, 7, 10, 43:
        stopped = jaxgpt.train(config, "broken", stop_at=step)
        assert (stopped.status, stopped.step, len(stopped.metrics)) == ("stopped", step, step)
    unbroken = jaxgpt.train(config, "unbroken")
    assert_same(jaxgpt.train(config, "broken"), unbroken)
    assert_same(jaxgpt.load("broken"), unbroken)
    assert len(list(Path("broken/checkpoints").iterdir())) == 2


def test_what_a_run_records():
    run = jaxgpt.train(configure({"train.eval_every": 25}), "run")
    lines = list(map(json.loads, Path("run/metrics.jsonl").read_text().splitlines()))
    assert [line["step"] for line in lines] == list(range(1, 61))
    assert [line["step"] for line in lines if "valid_loss" in line] == [25, 50, 60]
    assert [line["lr"] for line in lines] == pytest.approx(np.arange(60, 0, -1) / 6000, abs=1e-8)
    assert run.valid_loss == lines[-1]["valid_loss"]
    losses, tokens = ([line[name] for line in lines[-6:]] for name in ("loss", "tokens"))
    assert run.train_loss == pytest.approx(np.average(losses, weights=tokens))
    manifest = json.loads(Path("run/manifest.json").read_text())
    assert (manifest["format"], manifest["versions"]["jax"]) == (2, jax.__version__)
    assert_same(jaxgpt.train(jaxgpt.configure(config_file="run/config.toml"), "copy"), run)


def test_evaluating_and_saving_leave_training_alone():
    plain = jaxgpt.train(configure({"train.eval_every": 0}), "plain")
    busy = jaxgpt.train(configure({"train.eval_every": 3, "train.save_every": 25}), "busy")
    chex.assert_trees_all_equal(plain.params, busy.params)


def test_the_best_model_is_the_kept_one():
    jaxgpt.train(configure(KINDS["best"]), "run")
    run = jaxgpt.load("run")
    loss, step = min((m["valid_loss"], m["step"]) for m in run.metrics if "valid_loss" in m)
    assert step < run.step
    assert (run.valid_loss, run.evaluate().loss, run.progress.best_step) == (loss, loss, step)


def test_repeating_a_finished_run_changes_nothing():
    first, before = jaxgpt.train(configure(), "run"), contents("run")
    assert_same(jaxgpt.train(configure(), "run"), first)
    assert_same(jaxgpt.train(configure(), "run", stop_at=5), first)
    assert contents("run") == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"optim.lr": 0.02}, "optim.lr was 0.01 and is now 0.02"),
        ({"model.layers": 2}, "model.layers"),
        ({"train.steps": 100}, "train.steps"),
        ({"data.path": "other.txt"}, "data.*changed"),
        ({"data.tokenizer": "word"}, "tokenizer"),
    ],
)
def test_another_experiment_is_refused(changes, message):
    jaxgpt.train(configure(), "run", stop_at=5)
    before = contents("run")
    Path("other.txt").write_text(Path("trees.txt").read_text() + "\nash")
    with pytest.raises(jaxgpt.UserError, match=message):
        jaxgpt.train(configure(changes), "run")
    assert contents("run") == before


def test_a_constant_schedule_can_be_extended():
    longer = configure({"optim.schedule": "constant"})
    jaxgpt.train(jaxgpt.override(longer, {"train.steps": 30}), "run")
    jaxgpt.train(longer, "run")
    assert_same(jaxgpt.load("run"), jaxgpt.train(longer, "unbroken"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first(number):
    handler = signal.getsignal(number)
    with pytest.raises(KeyboardInterrupt, match="Saved at step"):
        jaxgpt.train(configure(), "run", callback=lambda run: os.kill(os.getpid(), number))
    assert signal.getsignal(number) == handler
    assert 0 < jaxgpt.load("run").step < 60
    assert_same(jaxgpt.train(configure(), "run"), jaxgpt.train(configure(), "unbroken"))


@pytest.mark.parametrize("keep", ["last", "best"])
def test_divergence_stops_the_run_and_keeps_a_finite_state(keep):
    config = configure({"optim.lr": 1e30, "train.keep": keep})
    run = jaxgpt.train(config, "run")
    assert (run.status, run.step, run.progress.diverged_at) == ("diverged", 1, 2)
    assert [line["step"] for line in run.metrics] == [1]
    chex.assert_tree_all_finite(jaxgpt.load("run").params)
    assert_same(jaxgpt.train(config, "run"), run)


def test_a_run_that_ends_far_above_where_it_began_has_diverged():
    run = jaxgpt.train(jaxgpt.preset(optim={"lr": 30}), "run")
    assert np.isfinite(run.metrics[-1]["loss"])
    assert run.status == jaxgpt.load("run").status == "diverged"


def test_overfitting_is_no_divergence():
    run = jaxgpt.train(configure({"train.steps": 600}), "run")
    assert run.valid_loss > run.metrics[0]["loss"] + 2
    assert run.status == "ok"


def test_the_training_loss_is_near_that_of_the_training_split():
    run = jaxgpt.train()
    assert run.train_loss == pytest.approx(run.evaluate(split="train").loss, abs=0.08)


def test_a_callback_sees_the_latest_weights_and_can_stop_the_run():
    seen = {}

    def callback(run):
        seen[run.step] = run
        return run.step >= 30

    stopped = jaxgpt.train(configure(), "run", callback=callback)
    assert (stopped.status, stopped.step, jaxgpt.load("run").step) == ("stopped", 30, 30)
    chex.assert_trees_all_equal(seen[20].params, jaxgpt.train(configure(), stop_at=20).params)
    assert_same(jaxgpt.train(configure(), "run"), jaxgpt.train(configure(), "unbroken"))


def test_the_weights_of_chosen_steps_are_kept():
    config = configure({"train.keep_every": 20, "train.keep": "best"})
    jaxgpt.train(config, "run", stop_at=30)
    jaxgpt.train(config, "run")
    early, stopped = jaxgpt.load("run", step=40), jaxgpt.train(configure(), stop_at=40)
    chex.assert_trees_all_equal(early.params, stopped.params)
    assert (early.step, early.valid_loss) == (40, stopped.valid_loss)
    with pytest.raises(jaxgpt.UserError, match="no weights at step 30; it has 20, 40, 60"):
        jaxgpt.load("run", step=30)


def test_an_empty_split_gives_no_loss_and_a_note(caplog):
    run = jaxgpt.train(configure({"data.valid": 0, "train.keep": "best"}), "run")
    assert (run.status, run.valid_loss, run.evaluate().loss) == ("ok", None, None)
    assert "validation split is empty" in caplog.text


def test_samples_say_whether_they_are_new():
    run = jaxgpt.train(configure({"data.valid": 0, "data.test": 0, "train.steps": 600}), "run")
    samples = run.sample(count=200, prompt="a", temperature=1)
    assert [s.new for s in samples] == ["a" + s.text not in TREES.split() for s in samples]
    assert {s.new for s in samples} == {True, False}


def test_a_run_samples_without_its_data_and_notices_other_data():
    samples = jaxgpt.train(configure(), "run").sample()
    Path("trees.txt").write_text("oak\nash")
    with pytest.raises(jaxgpt.UserError, match="has changed"):
        jaxgpt.load("run").evaluate()
    Path("trees.txt").unlink()
    assert jaxgpt.load("run").sample() == samples


@pytest.mark.parametrize("name", ["my run [1]", "実験/عربي 🌳", "a*b?{c}#%20'"])
def test_a_run_works_under_any_name_and_can_be_moved(name):
    jaxgpt.train(configure(), f"{name}/old", stop_at=20)
    shutil.move(f"{name}/old", f"{name}/new")
    moved = shutil.move("trees.txt", f"{name}/trees [2].txt")
    config = configure({"data.path": moved})
    jaxgpt.train(config, f"{name}/new")
    run = jaxgpt.load(f"{name}/new")
    assert run.evaluate().loss == run.valid_loss
    assert_same(run, jaxgpt.train(config, "unbroken"))


def test_each_run_without_a_name_gets_its_own_directory():
    paths = {jaxgpt.train(configure(), stop_at=0).path for _ in range(2)}
    assert paths == set(Path("runs").iterdir()) and len(paths) == 2


@pytest.mark.parametrize("line", ["渡し船 مرحبا 👍🏽", "oak " * 3000], ids=["scripts", "enormous"])
def test_one_line_again_and_again_is_learned(line):
    Path("trees.txt").write_bytes(f"{line}\n".encode() * 3)
    changes = {"data.valid": 0, "data.test": 0, "optim.lr": 0.05}
    [sample] = jaxgpt.train(configure(changes), "run").sample(count=1, temperature=0)
    assert sample.text == line[:16]


@pytest.mark.parametrize(
    "text",
    [
        "春眠不觉晓，处处闻啼鸟。夜来风雨声，花落知多少。" * 30,
        "في البدء كان الكلمة والكلمة نور على الطريق " * 30,
        "🙂👩‍🔬🎉🚀 " * 200,
        "abcdefghij" * 20_000,
    ],
    ids=["Chinese", "Arabic", "emoji", "one enormous line"],
)
def test_any_script_is_learned_and_sampled(text):
    Path("text.txt").write_text(text, encoding="utf-8")
    run = jaxgpt.train(jaxgpt.configure("text.txt", {"train.steps": 150}, preset="tinygpt"))
    [sample] = run.sample(prompt=text[:8], length=12, temperature=0)
    assert sample.text == text[8:20]
