"""Llama, Qwen and nanochat, in and out."""

import json
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from msgspec.structs import replace

import jaxgpt
from jaxgpt.config import Model, flatten
from jaxgpt.exchange.arrays import Tensors, write_tensors
from jaxgpt.exchange.model_types import TYPES
from jaxgpt.exchange.settings import nearest, type_mismatches

MODELS = ["llama", "llama with biases", "qwen2", "qwen3", "nanochat"]
RECIPES = ["lines", "text", "text-medium", "text-large", "answers"]
IDS = np.arange(12) * 23
WEIGHTS = Path("folder/model.safetensors")


def log_probs(run, ids=IDS):
    logits = jax.jit(jaxgpt.gpt_apply)(run.params, np.asarray(ids), run.model)
    return np.asarray(jax.nn.log_softmax(logits))


def their_log_probs(model, ids=IDS):
    import torch

    with torch.no_grad():
        return model(torch.tensor(ids)[None]).logits[0].log_softmax(-1).numpy()


@pytest.mark.parametrize("name", MODELS)
def test_an_import_gives_what_transformers_gave(make_folder, reference, name):
    run = jaxgpt.import_run(make_folder(name), "run")
    expected = reference("transformers.json")[name]["log_probs"]
    np.testing.assert_allclose(log_probs(run)[:, 0], expected, atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_an_import_goes_back_out_as_it_came(make_folder, name):
    run = jaxgpt.import_run(folder := make_folder(name), "run")
    again = jaxgpt.export_run(run, "again", "huggingface")
    chex.assert_trees_all_equal(dict(Tensors(again / WEIGHTS.name)), dict(Tensors(WEIGHTS)))
    first, second = (json.loads((one / "config.json").read_text()) for one in (folder, again))
    assert all(first[key] == second[key] for key in ("model_type", "bos_token_id", "eos_token_id"))
    back = jaxgpt.import_run(again, "back")
    assert back.model.head_size == run.model.head_size
    assert replace(back.model, given_head_size=0) == replace(run.model, given_head_size=0)


def test_of_several_chat_templates_the_default_is_kept(make_folder):
    folder = make_folder("llama")
    templates = [{"name": name, "template": f"for {name}"} for name in ("tool_use", "default")]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": templates}))
    again = jaxgpt.export_run(jaxgpt.import_run(folder, "run"), "again", "huggingface")
    assert "for default" in "".join(file.read_text() for file in again.glob("*.j*"))


@pytest.mark.parametrize("preset", RECIPES)
def test_our_recipes_go_out_as_nanochat(make_run, preset):
    run = make_run(preset)
    folder = jaxgpt.export_run(run, "folder", "huggingface")
    assert json.loads((folder / "config.json").read_text())["model_type"] == "nanochat"
    ids = IDS % run.model.vocab_size
    back = jaxgpt.import_run(folder, "back")
    np.testing.assert_allclose(log_probs(back, ids), log_probs(run, ids), atol=1e-5)


def test_a_model_that_fits_no_type_is_told_why_and_what_works(cli, make_run):
    make_run("microgpt")
    outcome = cli("export", "made", "--format", "huggingface", "--out", "folder")
    assert outcome.status == 1 and outcome.err.count("\n") == 1
    assert "model.norm is rms and must be" in outcome.err and "--format safetensors" in outcome.err
    assert [path.name for path in Path().iterdir()] == ["made"]


@pytest.mark.parametrize("kind", TYPES.values(), ids=TYPES)
def test_a_switch_that_is_added_later_is_refused_until_it_is_mapped(kind, monkeypatch):
    model = nearest(Model(activation=next(iter(kind.activations))), kind)
    assert type_mismatches(model, kind) == []

    def with_switch(settings):
        return flatten(settings) | {"model.sandwich": settings["model"] is model}

    monkeypatch.setattr("jaxgpt.exchange.arrays.flatten", with_switch)
    assert type_mismatches(model, kind) == ["model.sandwich is true and must be false"]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"model_type": "gemma"}),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 50.0}}),
        ("llama", {"partial_rotary_factor": 0.5}),
        ("llama", {"sliding_window": 4}),
        ("llama", {"quantization_config": {"bits": 4}}),
        ("llama", {"unheard_of": 2}),
        ("llama", {"hidden_size": "16"}),
        ("qwen2", {"use_sliding_window": True}),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("qwen3", {"layer_types": 2}),
        ("qwen3", {"mlp_bias": True}),
    ],
    ids=str,
)
def test_a_field_that_is_not_mapped_is_refused_by_name(make_folder, name, changes):
    with pytest.raises(jaxgpt.UserError, match=f"this model's {next(iter(changes))} is"):
        jaxgpt.import_run(make_folder(name, **changes), "run")
    assert not Path("run").exists()


def rewritten(change):
    return lambda: write_tensors(WEIGHTS, change(dict(Tensors(WEIGHTS))), {})


NORM, KEYS = "model.norm.weight", "model.layers.1.self_attn.k_proj.weight"
DAMAGE = {
    "empty": (lambda: WEIGHTS.write_bytes(b""), "cannot read"),
    "cut in the header": (lambda: WEIGHTS.write_bytes(WEIGHTS.read_bytes()[:99]), "cannot read"),
    "a byte short": (lambda: WEIGHTS.write_bytes(WEIGHTS.read_bytes()[:-1]), "cannot read"),
    "a pointer": (lambda: WEIGHTS.write_text("oid sha256:0\nsize 9\n"), "cannot read"),
    "lacking": (rewritten(lambda a: {k: a[k] for k in a.keys() - {NORM}}), "is missing"),
    "transposed": (rewritten(lambda a: a | {KEYS: a[KEYS].T}), "is (16, 8), not (8, 16)"),
    "not finite": (rewritten(lambda a: a | {NORM: a[NORM] * np.inf}), "is not finite"),
    "quantized": (rewritten(lambda a: a | {KEYS: a[KEYS].astype(np.int8)}), "is of the type I8"),
    "more": (rewritten(lambda a: a | {KEYS[:-6] + "bias": a[NORM]}), "has no place for"),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_bad_weights_get_one_line_and_leave_no_run(cli, make_folder, damage, message):
    make_folder()
    damage()
    outcome = cli("import", "folder", "--out", "runs/new")
    assert outcome.status == 1 and message in outcome.err and outcome.err.count("\n") == 1
    assert [path.name for path in Path().iterdir()] == ["folder"]


def test_a_config_of_a_vast_model_is_held_against_the_weights_first(make_folder):
    with pytest.raises(jaxgpt.UserError, match="not \\(2000000000, 16\\)"):
        jaxgpt.import_run(make_folder(vocab_size=2 * 10**9), "run")


@pytest.mark.parametrize("starts", [True, False])
def test_a_prompt_starts_as_the_models_tokenizer_says(make_folder, starts):
    jaxgpt.import_run(make_folder(starts=starts), "run")
    assert jaxgpt.inspect("run", "ab").ids.tolist() == [256] * starts + [97, 98]
    assert jaxgpt.inspect("run", "").ids.tolist() == [256]


def test_sampling_stops_at_each_of_the_models_end_tokens(make_folder):
    folder = make_folder(starts=False)
    (folder / "generation_config.json").write_text('{"eos_token_id": [257, 258]}')
    jaxgpt.import_run(folder, "run")
    samples = jaxgpt.load("run").sample(prompt="a", count=32, length=200, temperature=5, top_k=0)
    assert {one.tokens[-1] for one in samples if len(one.tokens) < 200} == {257, 258}
    assert not any({257, 258} & set(one.tokens[:-1]) or "<stop>" in one.text for one in samples)


@pytest.mark.parametrize("name", MODELS)
def test_transformers_agrees_past_2000_tokens(transformers, make_folder, reference, name):
    import torch

    run = jaxgpt.import_run(make_folder(name, starts=False), "run")
    theirs = transformers.AutoModelForCausalLM.from_pretrained("folder")
    stored = reference("transformers.json")[name]["log_probs"]
    np.testing.assert_allclose(their_log_probs(theirs)[:, 0], stored, atol=1e-5)
    ids = np.random.default_rng(0).integers(97, 123, 2040)
    np.testing.assert_allclose(log_probs(run, ids), their_log_probs(theirs, ids), atol=1e-3)
    [sample] = run.sample(prompt="".join(map(chr, ids)), length=20, temperature=0)
    [greedy] = theirs.generate(torch.tensor(ids)[None], max_new_tokens=20, do_sample=False)
    assert sample.tokens == greedy[2040:].tolist()
    again = jaxgpt.export_run(run, "again", "huggingface")
    back = transformers.AutoModelForCausalLM.from_pretrained(again)
    np.testing.assert_allclose(their_log_probs(back), their_log_probs(theirs), atol=1e-5)
