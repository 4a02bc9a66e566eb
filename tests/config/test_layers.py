from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxgpt
from jaxgpt.config import KEYS, PRESETS, flatten, nested

settings = st.fixed_dictionaries(
    {},
    optional={
        "seed": st.integers(0, 2**32 - 1),
        "data.valid": st.floats(0, 0.9),
        "model.layers": st.integers(1, 99),
        "model.tied": st.booleans(),
        "optim.lr": st.floats(0, 1e30),
        "optim.eps": st.floats(1e-30, 1),
        "train.eval_every": st.integers(0, 999) | st.just("epoch"),
        "train.log": st.lists(st.text(), max_size=2).map(tuple),
        "options.z": st.booleans() | st.integers(0, 9) | st.floats(-1, 1) | st.text(),
        "sample.prompt": st.text(),
        "sample.stop": st.text("\"'\\\n\r\t\0\x7f"),
    },
)


@given(st.sampled_from(list(PRESETS)), st.sampled_from(list(PRESETS)), settings)
def test_a_written_config_reads_back_the_same_over_any_preset(name, other, changes):
    config = jaxgpt.preset(name, changes)
    Path("config.toml").write_bytes(msgspec.toml.encode(nested(config)))
    assert jaxgpt.configure(preset=other, config_file="config.toml") == config


@given(settings)
def test_override_changes_the_given_keys_and_no_others(changes):
    before = jaxgpt.preset("makemore")
    assert flatten(jaxgpt.override(before, changes)) == flatten(before) | changes


def test_a_preset_then_a_file_then_settings():
    Path("mine.toml").write_text("[model]\nlayers = 3\nwidth = 32\n")
    config = jaxgpt.configure(None, {"model.width": 8}, preset="makemore", config_file="mine.toml")
    assert (config.model.norm, config.model.layers, config.model.width) == ("layer", 3, 8)


def test_nested_keys_and_numpy_numbers():
    config = jaxgpt.preset(optim={"lr": np.float32(0.5)}, seed=np.int64(3))
    assert config == jaxgpt.preset("microgpt", {"optim.lr": 0.5, "seed": 3})


def test_configs_are_frozen():
    with pytest.raises(AttributeError):
        jaxgpt.preset().model.width = 8


@pytest.mark.parametrize("name", ["list.txt", "~list.txt"])
def test_paths_in_a_file_are_relative_to_it(name):
    Path("folder").mkdir()
    Path("folder/mine.toml").write_text(f'data.path = "{name}"')
    config = jaxgpt.configure(preset="microgpt", config_file="folder/mine.toml")
    assert config.data.path == str(Path("folder", name).resolve())


def test_a_file_from_a_windows_editor():
    Path("mine.toml").write_bytes(b"\xef\xbb\xbfseed = 7\r\n\r\n[optim]\r\nlr = 1\r\n")
    assert jaxgpt.configure(config_file="mine.toml") == jaxgpt.preset(seed=7, optim={"lr": 1.0})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.widht": 8}, "did you mean 'model.width'"),
        ({"lr": 0.1}, "optim.lr'?\\??$"),
        ({"model": 3}, "unknown setting 'model'"),
        ({"model.width": "wide"}, "model.width cannot be 'wide'"),
        ({"model.width": 16.5}, "model.width cannot be 16.5"),
        ({"model.layers": True}, "model.layers cannot be True"),
        ({"model.heads": 3}, r"model.heads \(3\) must divide model.width \(16\)"),
        ({"model.heads": 16, "model.position": "rope"}, "even"),
        ({"optim.schedule": "step"}, "choose from constant, cosine"),
        ({"data.valid": 0.5, "data.test": 0.5}, "nothing to train on"),
        ({"train.accumulate": 2}, "cannot exceed train.batch"),
        ({"sample.stop": "\udce9"}, "not valid text"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(jaxgpt.UserError, match=message):
        jaxgpt.preset("microgpt", changes)


@pytest.mark.parametrize("value", [-1, float("nan"), float("inf"), None])
def test_no_setting_takes_a_senseless_number(value):
    for key in KEYS:
        with pytest.raises(jaxgpt.UserError, match=key):
            jaxgpt.preset("microgpt", {key: value})
