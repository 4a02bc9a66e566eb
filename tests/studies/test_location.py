"""Every study file and command keeps its own results."""

import shutil
from pathlib import Path

import pytest

import jaxgpt

STORED = Path(__file__).parents[1] / "stored/format-1/study"
QUESTION = """preset = "microgpt"
seeds = 2
[set]
data.path = "names.txt"
train.steps = 40
[arms.slow]
optim.lr = 1e-4
[arms.good]
"""


def contents(folder):
    names = ("results.csv", "results.json", "report.html", "study.toml")
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.name in names}


def compare(file, out=None):
    return jaxgpt.compare(file, out, report=False)


@pytest.fixture
def project(names, monkeypatch):
    """A/question.toml and B/question.toml, which differ only in the place of their data."""
    for folder in (Path("project/A"), Path("project/B")):
        folder.mkdir(parents=True)
        shutil.copy(names, folder)
        (folder / "question.toml").write_text(QUESTION)
    monkeypatch.chdir("project")

    def move():
        monkeypatch.chdir(names.parent)
        monkeypatch.chdir(Path("project").rename("moved"))

    return move


def test_files_of_one_name_keep_their_own_directories(project):
    first, second = compare("A/question.toml"), compare("B/question.toml")
    assert (first.path, second.path) == ("studies/question", "studies/question-2")
    project()
    Path("B/question.toml").write_text(QUESTION.replace("seeds = 2", "seeds = 3"))
    assert jaxgpt.preview_compare("B/question.toml").to_train == 2
    edited, same = compare("B/question.toml"), compare("A/question.toml")
    assert (edited.path, edited.trained, edited.comparison.exploratory) == (second.path, 2, True)
    assert (same.path, same.trained, same.comparison.exploratory) == (first.path, 0, False)
    shutil.rmtree(first.path)
    assert compare("B/question.toml").path == second.path


@pytest.mark.parametrize("commands", [("compare", "sweep"), ("sweep", "compare")])
def test_a_sweep_and_a_comparison_share_runs_and_keep_their_results(project, commands):
    earlier, later = (getattr(jaxgpt, command) for command in commands)
    first = earlier("A/question.toml")
    before = contents(first.path)
    second = later("A/question.toml")
    assert contents(first.path) == before
    assert (second.trained, len(contents(second.path))) == (0, 4)
    assert jaxgpt.load_study(second.path) == second
    assert later("A/question.toml", report=False).path == second.path
    assert first.comparison or second.comparison.exploratory
    assert jaxgpt.extract(second.path, out="best").config.optim.lr == 0.01


def test_extract_prefers_the_comparison_to_the_sweep(project):
    jaxgpt.sweep("A/question.toml", report=False)
    jaxgpt.compare("A/question.toml", first_seed=2, report=False)
    assert jaxgpt.extract("studies/question", out="best").config.seed == 2


def test_out_keeps_the_results_of_another_file(project):
    compare("A/question.toml", "out")
    before = contents("out")
    Path("B/question.toml").write_text(QUESTION.replace("1e-4", "1e-3"))
    second = compare("B/question.toml", "out")
    assert contents("out") == before
    assert (second.trained, second.comparison.exploratory) == (2, True)
    assert compare("A/question.toml", "out").path == "out"


@pytest.mark.parametrize("finished", [True, False])
def test_a_directory_that_records_no_source_goes_by_its_runs(project, finished):
    compare("A/question.toml")
    lost = [] if finished else ["results.json", "results.csv", "study.toml", "looks.json"]
    for name in ["sources.json", *lost]:
        Path("studies/question", name).unlink(missing_ok=True)
    project()
    assert compare("B/question.toml").path == "studies/question-2"
    again = compare("A/question.toml")
    assert (again.path, again.trained) == ("studies/question", 0)


def test_a_stored_comparison_keeps_its_results_and_its_baseline():
    shutil.copytree(STORED, "studies/question")
    text = (STORED / "study.toml").read_text()
    Path("other").mkdir()
    Path("other/question.toml").write_text(text.replace("0.001", "0.002"))
    assert compare("other/question.toml").path == "studies/question-2"
    swapped = text.replace("[arms.quick]", "").replace("[arms.slow]", "[arms.quick]\n[arms.slow]")
    Path("question.toml").write_text(swapped)
    assert compare("question.toml").comparison.exploratory
    Path("question.toml").write_text(text)
    assert not compare("question.toml").comparison.exploratory
    assert contents("studies/question") == contents(STORED)
