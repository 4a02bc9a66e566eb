"""Runs and studies of each released format open, whole. The folders in stored/ never change."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxgpt


@pytest.fixture(autouse=True)
def stored():
    shutil.copytree(Path(__file__).parent / "stored/format-1", ".", dirs_exist_ok=True)


def test_a_run_opens_scores_samples_and_resumes():
    run = jaxgpt.load("run")
    assert (run.step, run.status, len(run.metrics)) == (20, "stopped", 20)
    assert run.evaluate().loss == pytest.approx(run.valid_loss, abs=1e-5)
    assert run.train_loss == pytest.approx(np.mean([line["loss"] for line in run.metrics[-2:]]))
    assert all(sample.new is not None for sample in run.sample(count=3))
    resumed, afresh = jaxgpt.train(run.config, "run"), jaxgpt.train(run.config, "afresh")
    assert resumed.metrics[:20] == run.metrics[:20]
    assert resumed.valid_loss == pytest.approx(afresh.valid_loss, abs=1e-4)


def test_a_study_opens_reports_gives_up_its_weights_and_is_not_trained_again():
    study = jaxgpt.load_study("study")
    assert [arm.name for arm in study.comparison.arms] == ["slow", "quick"]
    assert {len(curves.loss) for curves in study.curves(study.results)} == {30}
    assert jaxgpt.report("study").is_file()
    result = study.results[-1]
    run = jaxgpt.extract("study", result.run, out="member")
    assert run.evaluate(split="test").loss == pytest.approx(result.test_loss, abs=1e-5)
    again = jaxgpt.compare("study/study.toml", "study", report=False)
    assert again.trained == 0
    assert not again.comparison.exploratory


TRAIN = (
    *("train", "story.txt", "--model.layers", 1, "--model.width", 8, "--model.context", 8),
    *("--train.steps", 40, "--train.batch", 4, "--train.eval-every", 10, "--sample.count", 0),
)
PLUGIN = ("--plugin", "idea.py")
FLAGS = {
    "muon": (),
    "plugin": (*PLUGIN, "--model.activation", "wave", "--optim.name", "lion", "--optim.lr", 0.003),
}


@pytest.fixture
def story(monkeypatch):
    """Work on running text. Format 1 held out its end, and had NAdam beside Muon."""
    monkeypatch.chdir("story")


def edit_plugin():
    Path("idea.py").write_text(Path("idea.py").read_text().replace("2 * x", "3 * x"))


@pytest.mark.parametrize("name", FLAGS)
def test_the_command_that_began_a_run_takes_it_to_the_end_it_would_have_had(story, cli, name):
    for stop in ("--stop-at", 30), ():  # The second time, it has today's format.
        assert cli(*TRAIN, *FLAGS[name], *stop, "--out", name).status == 0
    run, expected = jaxgpt.load(name), json.loads(Path("unbroken.json").read_bytes())[name]
    assert {key: run.metrics[-1][key] for key in expected} == pytest.approx(expected, abs=2e-4)
    assert (run.config.data.split, run.config.optim.nesterov) == ("end", name == "muon")
    assert run.evaluate().loss == pytest.approx(run.valid_loss, abs=1e-5)


def test_a_run_does_not_take_up_another_split(story, cli):
    assert "data.split was 'end'" in cli(*TRAIN, "--data.split", "content", "--out", "muon").err


def test_a_run_notices_that_its_plugin_has_changed(story, cli):
    edit_plugin()
    assert "has changed" in cli(*TRAIN, *FLAGS["plugin"], "--out", "plugin").err
    assert "has changed" in cli("eval", "plugin", *PLUGIN).err


def scores(study):
    return [result.valid_loss for result in jaxgpt.load_study(study).results]


def test_the_command_that_began_a_study_finishes_it(story, cli):
    sweep, expected = ("sweep", "question.toml", *PLUGIN, "--json", "--out"), scores("whole")
    assert cli(*sweep, "stopped").json["trained"] > 0
    np.testing.assert_allclose(scores("stopped"), expected, atol=2e-4)
    assert (cli(*sweep, "whole").json["trained"], scores("whole")) == (0, expected)
    edit_plugin()
    assert cli(*sweep, "whole").json["trained"] == 2
