from pathlib import Path

import pytest

import jaxgpt

DEFAULTS = {"slope": 0.5, "power": 1, "flip": False, "label": "a"}
SOURCE = f"""
import jaxgpt

def knobs(x, slope, power, flip, label):
    return (-slope if flip else slope) * x**power + len(label)

jaxgpt.register_activation("knobs", knobs, options={DEFAULTS})
"""
KNOBS = {"model.activation": "knobs"}


@pytest.fixture(autouse=True)
def plugin(scratch):
    Path("knobs.py").write_text(SOURCE)
    jaxgpt.load_plugin("knobs.py")


def preview(tiny, **design):
    return jaxgpt.preview_sweep(preset="microgpt", set=tiny(KNOBS), **design)


def test_flags_override_a_file_which_overrides_the_defaults(tiny, cli):
    Path("mine.toml").write_text('model.activation = "knobs"\n[options]\nslope = 0.1\npower = 3\n')
    flags = ["--options.slope", "2", "--options.flip", "true", "--stop-at", 0, "--out", "run"]
    flags += ["--data.path", tiny().data.path, "--preset", "microgpt", "--sample.count", 0]
    outcome = cli("train", "--plugin", "knobs.py", "--config", "mine.toml", *flags)
    assert outcome.status == 0, outcome.err
    options = jaxgpt.load("run").config.options
    assert repr(options) == repr({"flip": True, "label": "a", "power": 3, "slope": 2.0})


def test_a_random_search_draws_each_option_in_its_own_type(tiny):
    ranges = {"options.slope": {"log": [0.1, 10]}, "options.power": {"linear": [1, 3]}}
    runs = preview(tiny, random=ranges, samples=8).runs
    assert {type(run["options.power"]) for run in runs} == {int}
    assert len({run["options.slope"] for run in runs if 0.1 < run["options.slope"] < 10}) == 8


@pytest.mark.parametrize(
    ("key", "values", "compilations"),
    [
        ("options.slope", [1, 2.5, 3, 4], 1),
        ("model.init_std", [0.1, 0.2, 0.3, 0.4], 1),
        ("model.dropout", [0.1, 0.2, 0.3, 0.4], 1),
        ("options.power", [1, 2], 2),
        ("options.flip", [False, True], 2),
        ("options.label", ["a", "bb"], 2),
    ],
)
def test_floats_share_a_program_and_other_options_are_structure(tiny, key, values, compilations):
    plan = preview(tiny, grid={key: values})
    assert (plan.to_train, plan.compilations) == (len(values), compilations)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (KNOBS | {"options.slop": 0.1}, "did you mean 'slope'"),
        ({"options.slope": 0.1}, "no part in use has options"),
        (KNOBS | {"options.slope": "steep"}, "expected float"),
        (KNOBS | {"options.power": 1.5}, "expected int"),
        (KNOBS | {"options.flip": 1}, "expected bool"),
    ],
)
def test_a_run_refuses_an_option_that_does_not_fit(tiny, settings, message):
    with pytest.raises(jaxgpt.UserError, match=message):
        jaxgpt.train(tiny(settings), "run")
    assert not Path("run").exists()


def test_a_study_refuses_an_option_that_no_arm_takes(tiny):
    with pytest.raises(jaxgpt.UserError, match=r"no part in use declares options\.slop"):
        preview(tiny, grid={"options.slop": [0.1, 0.2]})


def test_an_arm_without_the_option_trains_once(tiny):
    arms = {"knobs": {}, "relu": {"model.activation": "relu"}}
    assert preview(tiny, grid={"options.slope": [0.1, 0.2]}, arms=arms).to_train == 3


def test_an_option_that_no_function_takes_is_refused():
    with pytest.raises(jaxgpt.UserError, match=r"'leaky' declares the option 'slop'"):
        jaxgpt.register_activation("leaky", lambda x, slope=0.1: x, options={"slop": 0.1})


def test_an_option_cannot_take_the_place_of_what_is_offered():
    with pytest.raises(jaxgpt.UserError, match=r"'mine' declares the option 'norm_eps'"):
        jaxgpt.register_norm("mine", lambda x, norm_eps: x, options={"norm_eps": 0.1})
