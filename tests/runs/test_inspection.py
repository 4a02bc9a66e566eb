import dataclasses
import logging
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxgpt
from jaxgpt.data.tokenizers import ByteTokenizer, CharTokenizer, WordTokenizer
from jaxgpt.engine.progress import Progress
from jaxgpt.model.init import gpt_shapes
from jaxgpt.parts import pinned
from jaxgpt.runs.inspection import label, token_texts

LETTERS = CharTokenizer([*"abcdefghijklmnopqrstuvwxyz", "\n"])


def fresh(**model):
    config = jaxgpt.preset("microgpt", model=model)
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda leaf: np.float32(rng.normal(0, 0.3, leaf.shape)), gpt_shapes(config.model)
    )
    return jaxgpt.Run(Path(), config, LETTERS, params, Progress(), pinned(config.model))


@pytest.mark.parametrize(("unit", "kind"), [("letter", CharTokenizer), ("word", WordTokenizer)])
def test_it_matches_tinygpt(reference, unit, kind):
    case = reference("tinygpt.json")[unit]
    w = {name: np.float32(value) for name, value in reference(case["export_file"])["w"].items()}
    config = jaxgpt.preset("tinygpt", model={"context": case["T"], "vocab_size": len(w["tok"])})
    block = {
        "attention_norm": {},
        "qkv": {"weight": np.hstack([w["q"], w["k"], w["v"]])[None]},
        "project": {"weight": w["o"][None]},
        "mlp_norm": {},
        "mlp": {
            name: {"weight": w[key][None], "bias": w[key + "b"]}
            for name, key in [("up", "up"), ("down", "dn")]
        },
    }
    output = {"weight": w["out"], "bias": w["outb"][0]}
    params = {"token": w["tok"], "position": w["pos"], "blocks": block, "output": output}
    run = jaxgpt.Run(Path(), config, kind(case["vocab"]), params, Progress(), config.model)

    forward = case["forward"]
    seen = jaxgpt.inspect(run, forward["prompt"])
    assert seen.ids.tolist() == forward["ids"]
    assert "".join(seen.tokens) == forward["prompt"]
    square = [np.pad(row, (0, len(seen.ids) - len(row))) for row in forward["attention"]]
    np.testing.assert_allclose(seen.attention, [[square]], atol=2e-6)
    np.testing.assert_allclose(seen.probabilities, forward["probs"], atol=2e-6)
    assert [one.id for one in seen.next(3)] == np.argsort(forward["probs"][-1])[:-4:-1].tolist()


@pytest.mark.parametrize("model", [{}, {"layers": 7, "position": "rope", "dropout": 0.5}])
def test_it_agrees_with_the_forward_pass(model):
    run = fresh(**model)
    seen = jaxgpt.inspect(run, "emma")
    assert seen.tokens == [*"\nemma"]
    apply = jax.jit(jaxgpt.gpt_apply, static_argnums=2)
    logs = np.asarray(jax.nn.log_softmax(apply(run.params, seen.ids, run.config.model)))
    np.testing.assert_allclose(seen.probabilities, np.exp(logs), atol=1e-4)
    np.testing.assert_allclose(seen.loss, [np.nan, *-logs[range(4), seen.ids[1:]]], atol=1e-3)
    assert seen.attention.shape == (run.config.model.layers, 4, 5, 5)
    np.testing.assert_allclose(seen.attention.sum(-1), 1, atol=1e-5)
    assert not np.triu(seen.attention, 1).any()


def test_a_plugins_rule_gives_its_own_weights():
    def even(q, k, v, mask):
        return mask / mask.sum(-1, keepdims=True) @ v

    jaxgpt.register_attention("even", even)
    seen = jaxgpt.inspect(fresh(attention="even"), "abc")
    np.testing.assert_allclose(seen.attention[0, 2, 3], 0.25)


def test_a_long_prompt_keeps_its_end():
    seen = jaxgpt.inspect(fresh(), "abcdefghijklmnopqrst")
    assert (seen.tokens, seen.dropped) == ([*"efghijklmnopqrst"], 5)


def test_one_program_serves_every_length(caplog):
    run = fresh(context=23)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for length in range(30):
            jaxgpt.inspect(run, "a" * length)
    assert caplog.text.count("Finished XLA compilation") == 1


def test_a_broken_model_is_named():
    run = fresh()
    broken = dataclasses.replace(run, params=jax.tree.map(lambda x: x * np.nan, run.params))
    with pytest.raises(jaxgpt.UserError, match="not finite"):
        jaxgpt.inspect(broken, "a")


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")))
def test_token_texts_keep_characters_whole(text):
    texts = token_texts(list(text.encode()), ByteTokenizer())
    assert len(texts) == len(text.encode()) and "".join(texts) == text


@given(st.text())
def test_labels_are_visible(token):
    assert label(token).isprintable() and label(token).strip()
