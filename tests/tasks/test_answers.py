"""Only answers are trained on and scored, however the examples lie in rows."""

import chex
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxgpt
from jaxgpt.data.batches import Shape, every_token
from jaxgpt.data.dataset import Split
from jaxgpt.data.tokenizers import IdTokenizer
from jaxgpt.engine import feed
from jaxgpt.engine.evaluation import Evaluator
from jaxgpt.engine.replay import stirred
from jaxgpt.engine.trainer import Trainer
from jaxgpt.model.init import gpt_shapes
from jaxgpt.training.loss import Objective, total_loss, widened

CONFIG = jaxgpt.preset(
    data={"answer_after": "="},
    model={"vocab_size": 3, "width": 8, "heads": 2, "layers": 2, "attention_bias": True},
    train={"batch": 6, "steps": 10},
)


def split_of(pairs):
    """Each prompt opens with the boundary 0, and each answer closes with it."""
    tokens, edges, answers = [0], [0], []
    for prompt, answer in pairs:
        tokens += [*prompt, *answer, 0]
        edges.append(len(tokens) - 1)
        answers.append((edges[-1] - len(answer), edges[-1]))
    return Split(np.array(tokens), np.array(edges), 1, np.array(answers))


def weights(model):
    zeros = jax.tree.map(lambda x: np.zeros(x.shape), gpt_shapes(model))
    return jax.tree.map(lambda x: 3 * x, stirred(zeros, model))


words = st.lists(st.integers(1, 9), min_size=1, max_size=7)


@given(st.lists(st.tuples(words, words), min_size=1, max_size=9))
def test_each_answer_token_is_a_target_once_after_its_own_prompt(pairs):
    split = split_of(pairs)
    inputs, targets, segments = widened(every_token(split, Shape.of(split, 16)))
    segments, found = np.zeros_like(inputs) if segments is None else segments, []
    for row, at in np.argwhere(targets >= 0):
        seen = inputs[row, : at + 1][segments[row, : at + 1] == segments[row, at]]
        found.append([*seen.tolist(), int(targets[row, at])])
    whole = [([0, *prompt, *answer, 0], len(prompt) + 2) for prompt, answer in pairs]
    assert sorted(found) == sorted(x[:n] for x, first in whole for n in range(first, len(x) + 1))
    assert split.targets == len(found)


def pairs_of(lengths, count=60):
    random = np.random.default_rng(0)
    return [
        (
            random.integers(1, 3, random.choice(lengths)),
            random.integers(1, 3, random.choice([0, 1])),
        )
        for _ in range(count)
    ]


LENGTHS = {"aligned": [4, 5], "packed": [1, 1, 2, 12]}


@pytest.mark.parametrize("layout", LENGTHS)
def test_the_scores_are_those_of_greedy_decoding(layout):
    pairs, model, params = pairs_of(LENGTHS[layout]), CONFIG.model, weights(CONFIG.model)
    params["output"]["weight"][:, 0] *= -1
    evaluator = Evaluator(split_of(pairs), model)
    assert bool(evaluator.shape.tail) == (layout == "aligned")
    rows = np.array([np.pad([0, *p, *a, 0], (0, 15 - len(p) - len(a))) for p, a in pairs])
    logits = jax.jit(jaxgpt.gpt_apply)(params, rows[:, :-1], model)
    losses, right = [], []
    for (prompt, answer), logs in zip(pairs, np.asarray(jax.nn.log_softmax(logits)), strict=True):
        logs = logs[len(prompt) : len(prompt) + len(answer) + 1]
        losses += list(-logs[range(len(logs)), [*answer, 0]])
        right.append(logs.argmax(-1) == [*answer, 0])
    accuracy, exact = np.hstack(right).mean(), np.mean([x.all() for x in right])
    assert 0 < exact < accuracy < 1
    expected = {"loss": np.mean(losses), "accuracy": accuracy, "exact_match": exact}
    assert evaluator(params) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "changes", [{}, {"position": "rope", "kv_heads": 1, "norm_place": "post"}], ids=str
)
def test_leaving_out_unscored_positions_saves_work_and_changes_no_gradient(changes):
    model, split = jaxgpt.override(CONFIG, model=changes).model, split_of(pairs_of([9, 10], 4))
    batch, params = every_token(split, Shape.of(split, 16)), weights(model)
    slope = jax.jit(
        jax.value_and_grad(lambda p, b: total_loss(p, b, model, Objective()).prediction)
    )
    short, whole = (slope.lower(params, b).compile() for b in (batch, widened(batch)))
    chex.assert_trees_all_close(short(params, batch), whole(params, widened(batch)), atol=1e-4)
    assert short.cost_analysis()["flops"] < 0.8 * whole.cost_analysis()["flops"]


def trained(config, pairs):
    split = split_of(pairs)
    trainer = Trainer([config], jaxgpt.Dataset(IdTokenizer(3), split, split, split, "pairs"))
    trainer.begin()
    list(trainer.run(config.train.steps))
    return trainer


def test_one_example_a_step_keeps_an_answer_in_the_second_half_of_its_row():
    pairs = [([1], [2])] * 8 + [([1] * 12, [2])] * 2
    trainer = trained(jaxgpt.override(CONFIG, train={"batch": 1}), pairs)
    assert trainer.progress[0].tokens == 2 * len(pairs)


def test_a_large_batch_is_cut_into_passes_that_change_only_rounding(monkeypatch):
    whole = trained(CONFIG, pairs := pairs_of([4, 5]))
    monkeypatch.setattr(feed, "CACHED_TOKENS", 14)
    cut = trained(CONFIG, pairs)
    assert (whole.feeder.rows, cut.feeder.rows) == (6, 2)
    chex.assert_trees_all_close(*jax.device_get((cut.kept, whole.kept)), atol=1e-4)


SUMS = jaxgpt.preset(
    "microgpt",
    data={"task": "addition", "valid": 0.2},
    options={"digits": 1},
    train={"batch": 32, "steps": 300, "eval_every": 10, "keep": "best", "metric": "accuracy"},
)


def test_the_metric_picks_the_kept_model():
    run = jaxgpt.train(SUMS, "run")
    lines = [line for line in run.metrics if "valid_loss" in line]
    best = max(lines, key=lambda line: (line["valid_accuracy"], -line["valid_loss"]))
    assert best is not min(lines, key=lambda line: line["valid_loss"])
    assert (run.progress.best_step, run.valid_loss) == (best["step"], best["valid_loss"])
    assert run.progress.scores["exact_match"] == best["valid_exact_match"]
    assert lines[0]["exact_match"] < lines[-1]["exact_match"] <= lines[-1]["accuracy"]


def test_a_run_ends_at_its_target_for_good():
    config = jaxgpt.override(SUMS, train={"target": 0.6})
    run = jaxgpt.train(config, "run")
    reached = [line["step"] for line in run.metrics if line.get("valid_accuracy", 0) >= 0.6]
    assert reached == [run.step] == [run.progress.target_step]
    assert (run.status, run.step < 300) == ("ok", True)
    assert jaxgpt.train(config, "run").metrics == run.metrics == jaxgpt.load("run").metrics


def test_each_member_of_a_cohort_ends_at_its_own_target():
    config = jaxgpt.override(SUMS, train={"target": 0.6, "keep": "last"}, model={"vocab_size": 12})
    members = [jaxgpt.override(config, optim={"lr": lr}) for lr in (0.01, 0.001, 0.0)]
    trainer = Trainer(members, jaxgpt.load_dataset(config))
    trainer.begin()
    list(trainer.run(300))
    quick, slow, idle = trainer.progress
    assert quick.step == quick.target_step < slow.step <= idle.step == 300
    assert (idle.target_step, quick.diverged_at) == (None, None)
    assert trainer.scores(trainer.kept)["loss"][0] == quick.valid_loss


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.metric": "exact_match"}, "exact_match needs answers"),
        ({"train.target": 2, "data.valid": 0}, "needs a validation split"),
        ({"train.metric": "accuracy", "train.target": 99}, "1 at most"),
    ],
)
def test_what_cannot_be_measured_is_refused(changes, message):
    with pytest.raises(jaxgpt.UserError, match=message):
        jaxgpt.train(jaxgpt.preset("microgpt", changes))
