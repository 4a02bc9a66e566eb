"""Compiled stretches and evaluation give what the plain pieces give."""

from pathlib import Path

import chex
import jax
import numpy as np
import pytest

import jaxgpt
from jaxgpt.data.batches import pad
from jaxgpt.engine.trainer import Trainer

# Mostly short, with a few that need several chunks and so give some steps a second pass.
LINES = ["".join("abcde"[(n + i * i) % 5] for i in range(n % 7 + 1)) for n in range(60)]
LINES += ["edcba" * 5, "abc" * 30]
SMALL = {"vocab_size": 6, "width": 8, "heads": 2, "context": 8}


@pytest.fixture(autouse=True)
def text(scratch):
    Path("list.txt").write_text("\n".join(LINES))


def configure(mode="lines", **changes):
    data = {"path": "list.txt", "mode": mode, "valid": 0.3}
    config = jaxgpt.preset(data=data, model=SMALL, train={"batch": 6, "steps": 20})
    return jaxgpt.override(config, changes)


def stretches(config, length="long"):
    trainer = Trainer([config], jaxgpt.load_dataset(config.data), length=length)
    trainer.begin()
    losses = np.concatenate(
        [stretch.metrics["loss"][0] for stretch in trainer.run(config.train.steps)]
    )
    return losses, jax.device_get(trainer.kept)


@pytest.mark.parametrize("mode", ["lines", "stream"])
def test_a_loop_of_ones_own_gives_the_same_run(mode):
    config = configure(mode)
    state, losses = jaxgpt.init_state(config), []
    for batch in jaxgpt.batches(config, jaxgpt.load_dataset(config.data)):
        state, metrics = jaxgpt.train_step(state, pad(batch, 32))  # One shape, one program.
        losses.append(metrics.loss)
    chex.assert_trees_all_close((np.array(losses), state.params), stretches(config), atol=2e-5)


@pytest.mark.parametrize(("mode", "dropout"), [("lines", 0), ("stream", 0.2)])
def test_accumulation_changes_only_rounding(mode, dropout):
    whole = configure(mode, model={"dropout": dropout})
    parts = jaxgpt.override(whole, {"train.accumulate": 4})
    chex.assert_trees_all_close(stretches(parts), stretches(whole), atol=2e-5)


def test_compiling_for_short_work_changes_only_rounding():
    config = configure(model={"context": 16}, train={"batch": 1})
    dataset = jaxgpt.load_dataset(config.data)
    short, long = (Trainer([config], dataset, length=length) for length in ("short", "long"))
    assert (short.tuning.inlined, short.feeder.halves) == ("sums", False)
    assert (long.tuning.inlined, long.feeder.halves) == ("products", True)
    chex.assert_trees_all_close(stretches(config, "short"), stretches(config), atol=2e-5)


def test_new_numbers_compile_nothing(caplog):
    jaxgpt.train(configure(), "first").sample()
    optim = {"lr": 0.1, "b1": 0.5, "eps": 1e-5, "clip": 1, "warmup": 3, "weight_decay": 0.1}
    other = configure(seed=7, optim=optim, train={"steps": 333, "eval_every": 50})
    with jax.log_compiles():
        jaxgpt.train(other, "second", stop_at=100)
        jaxgpt.train(other, "second").sample(temperature=0.9, seed=3)
        assert "Compiling" not in caplog.text
        jax.jit(lambda: 1)()
        assert "Compiling" in caplog.text


@pytest.mark.parametrize("mode", ["lines", "stream"])
def test_evaluation_scores_every_token_once_without_dropout(mode):
    run = jaxgpt.train(configure(mode, model={"dropout": 0.2 * (mode == "stream")}), "run")
    texts = [f"\n{line}\n" for line in LINES] if mode == "lines" else ["\n".join(LINES)]
    chunks = [text[at : at + 9] for text in texts for at in range(0, len(text) - 1, 8)]
    ids = np.array([run.tokenizer.encode(chunk.ljust(9, "a")) for chunk in chunks])
    logits = jax.jit(jaxgpt.gpt_apply, static_argnums=2)(run.params, ids[:, :-1], run.config.model)
    scores = np.take_along_axis(np.asarray(jax.nn.log_softmax(logits)), ids[:, 1:, None], -1)
    losses = -np.concatenate([row[: len(c) - 1] for row, c in zip(scores, chunks, strict=True)])
    expected = losses.mean(), losses.mean() / np.log(2), len(losses)
    assert tuple(run.evaluate("list.txt")) == pytest.approx(expected, abs=1e-5)
    assert run.evaluate().loss == run.valid_loss


def test_a_long_text_is_scored_in_full():
    run = jaxgpt.train(configure(), "run")
    Path("long.txt").write_text("\n".join(LINES * 250))
    short, long = run.evaluate("list.txt"), run.evaluate("long.txt")
    assert (long.tokens, long.loss) == (250 * short.tokens, pytest.approx(short.loss, abs=1e-5))


def test_an_epoch_trains_on_every_token_of_long_lines():
    config = configure(data={"valid": 0, "test": 0}, train={"batch": 1, "steps": len(LINES)})
    assert jaxgpt.train(config, "run").progress.tokens == sum(len(line) + 1 for line in LINES)
