"""Training a run for longer, with --from."""

import json
import shutil
from pathlib import Path
from unittest import mock

import chex
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxgpt
from jaxgpt.runs import longer
from jaxgpt.training.schedules import learning_rate

TREES = "oak ash elm fir yew pine birch cedar maple rowan alder hazel larch willow poplar spruce"
BASE = {
    "data": {"path": "trees.txt", "valid": 0.3},
    "model": {"width": 8, "heads": 2},
    "optim": {"schedule": "wsd", "warmup": 3},
    "train": {"steps": 30, "eval_every": 10},
}
MUON = {"model.context": 4, "train.batch": 5, "optim.name": "muon", "train.keep": "best"}


@pytest.fixture(autouse=True)
def trees(scratch):
    Path("trees.txt").write_text(TREES.replace(" ", "\n"))


def train(out, steps=30, changes=None, **options):
    config = jaxgpt.preset("microgpt", BASE)
    return jaxgpt.train(jaxgpt.override(config, changes, train={"steps": steps}), out, **options)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_same(run, other):
    chex.assert_trees_all_equal(jax.device_get(run.params), jax.device_get(other.params))
    for name in "config", "metrics", "status", "train_loss", "valid_loss":
        assert getattr(run, name) == getattr(other, name)
    assert run.progress.tokens == other.progress.tokens


@given(st.integers(1, 10**6), st.integers(1, 10**6), st.integers(0, 200), st.floats(0.01, 1))
def test_longer_runs_have_the_same_rates_until_the_decay(steps, more, warmup, share):
    optim = {"schedule": "wsd", "warmup": warmup, "decay_share": share}
    config = jaxgpt.preset("microgpt", optim=optim, train={"steps": steps})
    start = longer.decay_start(config)
    last = np.int32(max(start - 1, 0))
    rates = [learning_rate(config.optim, last, np.int32(n)) for n in (steps, steps + more)]
    assert rates[0] == rates[1]
    assert (1 - share) * steps - 1 <= start < steps


def test_under_wsd_it_equals_the_run_planned_that_long(cli, caplog):
    train("short", 30, MUON)
    before = contents("short")
    command = "train", "--from", "short", "--train.steps", 50, "--out", "long"
    assert cli(*command, "--stop-at", 25).status == cli(*command).status == 0
    assert contents("short") == before
    assert cli("train", "--from", "long", "--train.steps", 70, "--out", "longest").status == 0
    assert_same(jaxgpt.load("longest"), train("planned", 70, MUON))
    assert "will differ" not in caplog.text


def test_it_takes_over_kept_weights_and_outlives_its_parent():
    kept = {"train.keep_every": 8}
    train("short", 30, kept)
    train("long", 50, kept, from_run="short", stop_at=20)
    shutil.rmtree("short")
    assert_same(train("long", 50, kept), train("planned", 50, kept))
    for step in 16, 24:  # The decay of the short run began between the two.
        chex.assert_trees_all_equal(*(jaxgpt.load(run, step).params for run in ("long", "planned")))


def test_a_kill_before_the_first_checkpoint_loses_nothing():
    train("short", stop_at=12)
    train("long", 50, from_run="short", stop_at=14)
    shutil.rmtree("long/checkpoints")
    with pytest.raises(jaxgpt.UserError, match="repeat with --from"):
        train("long", 50)
    assert_same(train("long", 50, from_run="short"), train("planned", 50))


def test_without_the_state_before_the_decay_it_goes_on_from_the_end_and_says_so(caplog):
    short = train("short")
    shutil.rmtree("short/before-decay")
    long = train("long", 50, from_run="short")
    assert long.metrics[:30] == short.metrics and long.step == 50
    assert "no checkpoint was kept" in caplog.text


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"optim.schedule": "constant"}, None),
        ({"optim.schedule": "cosine"}, "cosine schedule"),
        ({"data.task": "addition"}, None),
        ({"data.task": "addition", "options.curriculum": 0.5}, "curriculum"),
    ],
)
def test_what_keeps_it_from_the_planned_run_is_named(settings, cause):
    short = jaxgpt.preset("microgpt", {"optim.schedule": "wsd", "train.batch": 16} | settings)
    long = jaxgpt.override(short, {"train.steps": 2000})
    found = longer.departure(short, long, jaxgpt.load_dataset(short), 600)
    assert cause in found if cause else found is None


def test_what_is_no_longer_run_is_refused_and_leaves_nothing(cli):
    run = train("short")
    jaxgpt.save(run.params, run.config, run.tokenizer, "saved")
    train("diverged", changes={"optim.lr": 1e30})
    Path("other.txt").write_text(TREES.replace(" ", "\n") + "\nlime")
    before = contents(".")
    for flags, words in {
        "--from short": "has 30 steps and the new run would have 30",
        "--from short --train.tokens 50": "has 30 steps",
        "--from short --train.steps 50 --optim.lr 0.1": "optim.lr was 0.01 and is now 0.1",
        "--from short --train.steps 50 --out short": "another --out",
        "--from short --train.steps 50 --init short": "give only one",
        "--from short --train.steps 50 --preset lines": "leave --preset out",
        "--from short --train.steps 50 other.txt": "other data",
        "--from saved --train.steps 50": "without its optimizer",
        "--from diverged --train.steps 50": "diverged",
        "--from nowhere --train.steps 50": "is not a run",
    }.items():
        outcome = cli("train", *flags.split())
        assert outcome.status and words in outcome.err, (flags, outcome.err)
    assert contents(".") == before


def test_a_longer_run_of_format_1_keeps_its_overlong_lines():
    Path("trees.txt").write_text(TREES.replace(" ", "\n") + "\n" + "oak" * 10)
    train("short")
    manifest = Path("short/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"began_in_format": 1}))
    with mock.patch("jaxgpt.data.reading.MAX_LINE", 20):
        train("long", 50, from_run="short", stop_at=40)
        assert train("long", 50).step == 50
        with pytest.raises(jaxgpt.UserError, match="over the limit"):
            train("new")
