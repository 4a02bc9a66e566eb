"""A format keeps what a setting of the model means, or refuses the setting by name."""

import json
import re
from pathlib import Path

import chex
import numpy as np
import pytest

import jaxgpt

PRESETS = {"huggingface": "gpt2", "tinygpt": "tinygpt"}
ONE_LAYER = {"huggingface": {"model.layers": 1}, "tinygpt": {"model.layers": 1, "model.heads": 1}}
REFUSED = [
    {"model.block": "Shift", "options.gain": 2.0},
    {"model.activation": "tilted", "options.tilt": 0.3},
    {"model.kv_heads": 1, "model.heads": 2},
    {"model.head_size": 4},
    {"model.norm_place": "post"},
    {"model.position": "none"},
    {"model.position": "rope", "model.rope_base": 50.0},
]


@pytest.fixture(autouse=True)
def plugins():
    jaxgpt.register_block(
        "Shift",
        lambda model: {"mix": jaxgpt.linear_spec(model, model.width, model.width, bias=False)},
        lambda p, x, view, model, gain, **_: x + gain * jaxgpt.linear(p["mix"], x),
        options={"gain": 1.0, "taps": 2, "mode": "a", "gated": False},
    )
    jaxgpt.register_activation("tilted", lambda x, tilt: abs(x) + tilt * x, options={"tilt": 0.1})


@pytest.mark.parametrize("format", PRESETS)
@pytest.mark.parametrize("settings", REFUSED, ids=str)
def test_what_a_format_lacks_is_refused_by_name(make_run, format, settings):
    run = make_run(PRESETS[format], ONE_LAYER[format] | settings)
    key, value = next(iter(settings.items()))
    with pytest.raises(jaxgpt.UserError, match=re.escape(f"{key} is {value} and must be")):
        jaxgpt.export_run(run, "out", format)
    assert not Path("out").exists()


@pytest.mark.parametrize("format", PRESETS)
def test_what_a_format_can_hold_keeps_the_logits(make_run, text, format):
    """The heads are spelt out but usual, and no position is rotated."""
    heads = ONE_LAYER[format].get("model.heads", 2)
    model = {"kv_heads": heads, "head_size": 16 // heads, "rope_base": 50.0, "norm_eps": 0.5}
    run = make_run(PRESETS[format], ONE_LAYER[format] | {"model": model})
    Path("text.txt").write_text(text, encoding="utf-8")
    out, file = ("out.json", "text.txt") if format == "tinygpt" else ("out", None)
    back = jaxgpt.import_run(jaxgpt.export_run(run, out, format), "back", file)
    ours, theirs = (jaxgpt.gpt_apply(r.params, np.arange(16), r.model) for r in (run, back))
    np.testing.assert_allclose(theirs, ours, atol=1e-4)
    assert format == "tinygpt" or json.loads(Path(out, "config.json").read_text())["n_head"] == 2


@pytest.mark.parametrize(
    "settings",
    [
        {
            "model": {"kv_heads": 1, "head_size": 4, "norm_place": "post", "norm_eps": 0.5},
            "model.position": "rope",
            "model.rope_base": 50.0,
        },
        {
            "model": {"block": "Shift", "position": "none"},
            "options": {"gain": 2.0, "taps": 3, "mode": "7", "gated": True},
            "train.log": ["grad_norm"],
        },
    ],
    ids=["built in", "plugin"],
)
def test_safetensors_keeps_everything(make_run, settings):
    run = make_run("gpt2", settings)
    jaxgpt.import_run(jaxgpt.export_run(run, "m.safetensors"), "back")
    back = jaxgpt.load("back")
    assert repr(back.config) == repr(run.config)  # Unlike ==, this tells 2 from 2.0.
    chex.assert_trees_all_equal(back.params, run.params)
