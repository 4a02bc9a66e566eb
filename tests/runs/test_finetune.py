import shutil
from pathlib import Path

import chex
import numpy as np
import pytest

import jaxgpt
from jaxgpt.accel.memory import needed_bytes
from jaxgpt.data.tokenizers import ByteTokenizer
from jaxgpt.runs.directory import RunDirectory

ITEMS = [a + b + "x" for a in "abcdefghijkl" for b in "aeiouy"]


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    return jaxgpt.train(jaxgpt.preset("microgpt"), tmp_path_factory.mktemp("parent"))


@pytest.fixture
def tune(cli, parent):
    Path("items.txt").write_text("\n".join(ITEMS))

    def run(*more, init=parent.path, out="tuned"):
        flags = ["--train.steps", 40, "--sample.count", 0, "--out", out, "--json"]
        return cli("train", "items.txt", "--init", init, *flags, *more)

    return run


def test_it_starts_from_the_parent_with_its_vocabulary(parent, tune):
    assert tune("--stop-at", 0, "--model.context", 8, "--model.dropout", 0.1).json["step"] == 0
    run = jaxgpt.load("tuned")
    assert run.tokenizer.describe() == parent.tokenizer.describe()
    expected = parent.params | {"position": parent.params["position"][:8]}
    chex.assert_trees_all_equal(run.params, expected)


def test_it_learns_the_new_data_and_resumes_exactly(parent, tune):
    tune(out="unbroken")
    tune("--stop-at", 15)
    moved = shutil.copytree(parent.path, "moved")
    assert tune(init=moved).json["status"] == "ok"
    run, unbroken = jaxgpt.load("tuned"), jaxgpt.load("unbroken")
    chex.assert_trees_all_equal(run.params, unbroken.params)
    assert run.metrics == unbroken.metrics
    assert run.evaluate("items.txt").loss < parent.evaluate("items.txt").loss - 0.5


def test_python_needs_only_the_file_and_leaves_the_parent_alone(parent, tune):
    run = jaxgpt.train("items.txt", "tuned", init=parent.path, stop_at=1)
    assert run.config.model == parent.config.model
    assert not np.array_equal(run.params["token"], parent.params["token"])
    assert jaxgpt.load(parent.path).step == parent.step


@pytest.mark.parametrize(
    ("key", "value"),
    [("model.width", 32), ("model.heads", 3), ("model.context", 17), ("data.tokenizer", "byte")],
)
def test_a_conflicting_setting_is_refused_by_name(tune, key, value):
    outcome = tune(f"--{key}", value)
    assert outcome.status == 1 and f"{key} is " in outcome.err and f"not {value!r}" in outcome.err
    assert not Path("tuned").exists()


def test_a_config_for_another_model_is_refused(parent):
    with pytest.raises(jaxgpt.UserError, match=r"model\.layers is 1 there, not 4"):
        jaxgpt.train(jaxgpt.preset("makemore"), "tuned", init=parent.path)


def test_another_start_is_refused(tune):
    tune("--stop-at", 0)
    jaxgpt.train(jaxgpt.preset("microgpt"), "other", stop_at=0)
    assert "--init differs" in tune(init="other").err
    assert "--init differs" in tune(out="other").err


@pytest.mark.parametrize("init", [("--init", "parent"), ()], ids=["repeated", "left out"])
def test_a_stopped_fine_tune_resumes_once_its_parent_is_gone(cli, parent, tune, init):
    tune(out="unbroken")
    tune("--stop-at", 15, init=shutil.copytree(parent.path, "parent"))
    shutil.rmtree("parent")
    assert cli("train", "items.txt", *init, "--train.steps", 40, "--out", "tuned").status == 0
    assert jaxgpt.load("tuned").metrics == jaxgpt.load("unbroken").metrics


def test_the_parents_own_text_keeps_the_parents_splits(tune):
    data = {"path": "items.txt", "split": "end", "valid": 0.2}
    parent = jaxgpt.train(jaxgpt.preset(data=data), "parent", stop_at=0)
    assert jaxgpt.configure(shutil.copy("items.txt", "copy.txt"), init="parent").data.split == "end"
    Path("copy.txt").write_text("\n".join(ITEMS[1:]))
    assert jaxgpt.configure("copy.txt", init=parent.path).data.split == "content"


def test_a_preset_gives_its_recipe_and_not_its_model(parent):
    config = jaxgpt.configure(init=parent.path, preset="makemore")
    assert (config.model, config.optim) == (parent.config.model, jaxgpt.preset("makemore").optim)


@pytest.mark.parametrize("settings", [{}, {"train.batch": 64}, {"data.mode": "lines"}])
def test_the_defaults_suit_gpt2_on_a_laptop(settings):
    Path("gpt2").mkdir()
    origin = {"data_hash": None}
    RunDirectory(Path("gpt2")).create(jaxgpt.preset("gpt2"), ByteTokenizer(), None, origin)
    config = jaxgpt.configure("story.txt", settings, init="gpt2")
    assert 1e-5 <= config.optim.lr <= 1e-4 and config.optim.warmup and config.optim.clip
    assert needed_bytes(config, config.train.batch // config.train.accumulate, 1024) < 6e9
    with pytest.raises(jaxgpt.UserError, match="no data of its own"):
        jaxgpt.configure(init="gpt2")
