"""jaxgpt against values that the source programs computed. See reference/README.md."""

import functools
import random

import chex
import jax
import numpy as np
import pytest

import jaxgpt
from experiments import replay
from jaxgpt.data.tokenizers import CharTokenizer, WordTokenizer

TOKENIZERS = {"letter": CharTokenizer, "word": WordTokenizer}
TWO_LAYERS = {"model": {"layers": 2, "width": 8, "heads": 2, "context": 8}, "train.steps": 80}

assert_close = functools.partial(np.testing.assert_allclose, rtol=0, atol=1e-5)
assert_trees_close = functools.partial(chex.assert_trees_all_close, rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def microgpt(reference):
    case = reference("microgpt_two_layers.json")
    return case, jaxgpt.preset("microgpt", TWO_LAYERS, model={"vocab_size": len(case["chars"]) + 1})


def test_microgpt_vocabulary_shuffle_and_initial_weights(microgpt):
    case, config = microgpt
    tokenizer = CharTokenizer.fit("\n".join(case["lines"]), lines=True)
    assert tokenizer.pieces[: tokenizer.boundary] == case["chars"]
    generator, documents = random.Random(replay.SEED), list(case["lines"])
    generator.shuffle(documents)
    assert documents == case["docs"]
    for name, matrix in replay.draw_weights(generator, config).items():
        assert_close(matrix, case["initial_weights"][name], atol=1e-11)


def test_microgpt_first_gradient(microgpt):
    case, config = microgpt
    batch = jax.tree.map(lambda rows: rows[0], replay.lay_out(case["docs"], case["chars"], config))
    params = replay.as_params(case["initial_weights"], config)
    gradient = jax.jit(jax.grad(jaxgpt.gpt_loss), static_argnums=2)(params, batch, config.model)
    assert_trees_close(gradient, replay.as_params(case["first_gradient"], config), atol=1e-6)


def test_microgpt_losses_weights_and_samples(microgpt):
    case, config = microgpt
    losses, samples, params = replay.replay("microgpt", case["lines"], TWO_LAYERS)
    assert_close(losses, case["losses"])
    assert_trees_close(params, replay.as_params(case["final_weights"], config))
    assert samples == case["samples"]


def tinygpt_params(matrices):
    w = {name: np.array(matrix, np.float32) for name, matrix in matrices.items()}
    return {
        "token": w["tok"],
        "position": w["pos"],
        "blocks": {
            "attention_norm": {},
            "qkv": {"weight": np.hstack([w["q"], w["k"], w["v"]])[None]},
            "project": {"weight": w["o"][None]},
            "mlp_norm": {},
            "mlp": {
                "up": {"weight": w["up"][None], "bias": w["upb"]},
                "down": {"weight": w["dn"][None], "bias": w["dnb"]},
            },
        },
        "output": {"weight": w["out"], "bias": w["outb"][0]},
    }


@pytest.fixture(scope="module")
def tinygpt(reference):
    return reference("tinygpt.json")


@pytest.fixture(scope="module", params=TOKENIZERS)
def trained(request, tinygpt):
    """A case, its config, and the parameters and losses that its 50 steps give here."""
    case = tinygpt[request.param]
    sizes = {"vocab_size": case["vocab_size"], "context": case["T"], "width": case["d"]}
    config = jaxgpt.preset("tinygpt", model=sizes)
    spans = np.array(case["train"]["window_starts"])[..., None] + np.arange(case["T"] + 1)
    windows = np.take(case["ids"], spans, mode="wrap")
    state = jaxgpt.init_state(config, tinygpt_params(case["initial_weights"]))
    batches = jaxgpt.Batch(windows[..., :-1], windows[..., 1:])
    state, metrics = jax.lax.scan(jaxgpt.train_step, state, batches)
    return case, config, state.params, metrics.loss


def test_tinygpt_losses_and_weights(trained, reference):
    case, config, params, losses = trained
    assert jaxgpt.count_parameters(config.model) == case["param_count"]
    assert config.train.batch == case["train"]["batch"]
    assert_close(losses, case["train"]["losses"])
    assert_trees_close(params, tinygpt_params(reference(case["export_file"])["w"]))


def test_tinygpt_starts_with_the_same_spreads(trained):
    case, config, *_ = trained
    ours = jaxgpt.gpt_init(jax.random.key(0), config.model)
    spreads = jax.tree.map(np.std, (ours, tinygpt_params(case["initial_weights"])))
    chex.assert_trees_all_close(*spreads, rtol=0.2)


def test_tinygpt_probabilities_and_attention(trained):
    case, config, params, _ = trained
    forward, model = case["forward"], config.model
    ids = np.array(forward["ids"])

    @jax.jit
    def look(params):
        logits, activations = jaxgpt.gpt_apply(params, ids, model, capture=True)
        return jax.nn.softmax(logits), activations["attention"][0, 0]

    probabilities, attention = jax.device_get(look(params))
    assert_close(probabilities, forward["probs"])
    assert_close(attention, [row + [0] * (len(ids) - len(row)) for row in forward["attention"]])


@pytest.mark.parametrize("index", range(4), ids=["sliding", "stop", "no prompt", "long prompt"])
def test_tinygpt_generation(trained, index):
    case, config, params, _ = trained
    run = case["generate"][index]
    settings = {
        "prompt": run["prompt"],
        "length": run["count"],
        "temperature": run["temperature"],
        "stop": run["stop_at"] or "",
    }
    [sample] = jaxgpt.sample_text(
        params,
        TOKENIZERS[case["unit"]](case["vocab"]),
        jaxgpt.override(config, sample=settings),
        uniforms=np.resize(run["uniforms"], (1, run["count"])),
    )
    assert (sample.tokens, sample.text) == (run["picked_ids"], run["text"])
    assert_close(sample.probabilities, run["picked_probs"])


def test_tinygpt_vocabularies(tinygpt):
    for case in tinygpt["letter"], tinygpt["word"], tinygpt["short_text"], tinygpt["vocab_case"]:
        text = case.get("text", tinygpt["text"])
        tokenizer = TOKENIZERS[case["unit"]].fit(text)
        assert tokenizer.pieces == case["vocab"]
        assert tokenizer.encode(text).tolist() == case["ids"]


@pytest.mark.parametrize("index", range(18))
def test_tinygpt_tokenizer_cases(tinygpt, index):
    case = tinygpt["tokenizer_cases"][index]
    tokenizer = TOKENIZERS[case["unit"]](tinygpt[case["unit"]]["vocab"])
    assert list(tokenizer.split(case["text"])) == case["split"]
    assert tokenizer.decode(case["encode"], case["before"]) == case["decode"]
    if len(case["encode"]) == len(case["split"]):
        assert tokenizer.encode(case["text"]).tolist() == case["encode"]
    else:  # TinyGPT drops what it does not know.
        with pytest.raises(jaxgpt.UserError, match="not in the model's vocabulary"):
            tokenizer.encode(case["text"])
