"""Runs and studies of each released format open, whole. The folders in stored/ never change."""

import shutil
from pathlib import Path

import pytest

import jaxgpt


@pytest.fixture(autouse=True)
def stored():
    shutil.copytree(Path(__file__).parent / "stored/format-1", ".", dirs_exist_ok=True)


def test_a_run_opens_scores_samples_and_resumes():
    run = jaxgpt.load("run")
    assert (run.step, run.status, len(run.metrics)) == (20, "stopped", 20)
    assert run.evaluate().loss == pytest.approx(run.valid_loss, abs=1e-5)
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
