"""Generated tasks: their examples are right, and held-out ones stay apart."""

from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpt


def configure(task, **options):
    model = {"layers": 1, "width": 8, "heads": 2}
    train = {"steps": 30, "batch": 10, "eval_every": 10}
    data = {"task": task, "valid": 0.2, "test": 0.2}
    return jaxgpt.preset("microgpt", data=data, model=model, train=train, options=options)


def examples(dataset, name):
    """Each prompt and answer, as text."""
    split, decode = getattr(dataset, name), dataset.tokenizer.decode
    for start, (first, last) in zip(split.boundaries, split.answers, strict=False):
        yield decode(split.tokens[start:first]), decode(split.tokens[first : last + 1])


def test_sums_are_right_and_held_out_ones_have_all_their_digits():
    dataset = jaxgpt.load_dataset(configure("addition", digits=6, curriculum=0.5))
    operands = {}
    for name in "train", "test":
        operands[name] = []
        for prompt, answer in examples(dataset, name):
            a, b = map(int, prompt.removesuffix("=").split("+"))
            assert a + b == int(answer[::-1])
            operands[name].append(a)
    assert len(operands["test"]) == 10_000
    assert max(operands["train"][:500]) < 100 < 400_000 < np.mean(operands["test"])


def test_a_finite_task_has_each_example_once_in_just_the_shares_asked_for():
    dataset = jaxgpt.load_dataset(jaxgpt.preset("grokking"))
    splits = [dict(examples(dataset, name)) for name in ("train", "valid", "test")]
    assert len(splits[0]) == jaxgpt.preset("grokking").train.batch
    expected = {f"{a} {b} =": str((a + b) % 113) for a in range(113) for b in range(113)}
    assert sum(map(len, splits)) == len(expected)
    assert splits[0] | splits[1] | splits[2] == expected


def test_recall_asks_for_a_value_that_it_gave_and_can_be_tested_on_more_pairs():
    dataset = jaxgpt.load_dataset(configure("recall", pairs=3, test_pairs=5))
    for name, count in ("valid", 3), ("test", 5):
        for prompt, answer in examples(dataset, name):
            *pairs, asked = prompt.split()
            table = dict(zip(pairs[::2], pairs[1::2], strict=True))
            assert (len(table), table[asked]) == (count, answer)


def test_a_held_out_prompt_is_never_trained_on():
    config = jaxgpt.override(configure("addition", digits=1), train={"batch": 100})
    dataset, trained = jaxgpt.load_dataset(config), set()
    for inputs, targets, _ in jaxgpt.batches(config, dataset):
        trained |= set(map(dataset.tokenizer.decode, inputs[(targets >= 0).any(1), :4]))
    valid, test = ({prompt for prompt, _ in examples(dataset, s)} for s in ("valid", "test"))
    assert min(map(len, (trained, valid, test))) > 10
    assert len(trained) + len(valid) + len(test) == len(trained | valid | test) == 100


def reverse(key, progress, longest):
    """Words of any length, so with padding on both sides."""
    length, *letters = jax.random.randint(key, (longest + 1,), 0, longest)
    letters, unused = jnp.stack(letters), jnp.arange(longest) > length
    prompt = jnp.append(jnp.where(unused, -1, letters)[::-1], longest)
    return prompt, jnp.where(unused, -1, letters)


@pytest.fixture
def config():
    tokens = "abcde>"
    jaxgpt.register_task("reverse", reverse, tokens, options={"longest": 5})
    return jaxgpt.override(configure("reverse"), model={"vocab_size": len(tokens)})


def test_the_engine_trains_on_what_batches_gives_in_any_passes_and_resumes(config):
    state, losses = jaxgpt.init_state(config), []
    for batch in jaxgpt.batches(config, jaxgpt.load_dataset(config)):
        state, metrics = jaxgpt.train_step(state, batch)
        losses.append(metrics.loss)
    jaxgpt.train(config, "run", stop_at=13)
    run = jaxgpt.train(jaxgpt.override(config, train={"accumulate": 3}), "run")
    np.testing.assert_allclose([line["loss"] for line in run.metrics], losses, atol=2e-5)
    chex.assert_trees_all_close(*jax.device_get((run.params, state.params)), atol=1e-4)


def test_a_cohorts_member_gets_the_examples_of_its_seed(config):
    study = jaxgpt.sweep(set=jaxgpt.config.flatten(config), seeds=4, report=False)
    alone = jaxgpt.train(jaxgpt.override(config, seed=3))
    assert study.results[3].valid_loss == pytest.approx(alone.valid_loss, abs=1e-4)
    assert len({result.valid_loss for result in study.results}) == 4


def test_an_edit_to_the_curriculum_is_another_run(config):
    def edited(key, progress, longest):
        prompt, answer = reverse(key, progress, longest)
        return prompt, jnp.where((progress > 0.5) & (progress < 0.6), answer.clip(max=0), answer)

    jaxgpt.train(config, "run", stop_at=0)
    jaxgpt.register_task("reverse", edited, "abcde>", options={"longest": 5})
    with pytest.raises(jaxgpt.UserError, match="data or its tokenizer has changed"):
        jaxgpt.train(config, "run")


ONE = np.array([1])


@pytest.mark.parametrize(
    ("make", "tokens", "message"),
    [
        (lambda key, progress: ONE, "ab", "must return a prompt and an answer"),
        (lambda key, progress: (ONE, ONE / 2), "ab", "must return a prompt and an answer"),
        (lambda key, progress: (ONE, ONE + 1), "ab", "gives the id 2, but has 2 tokens"),
        (lambda key, progress: (np.array([1, -1]), ONE), "ab", "may pad only"),
        (lambda key, progress: (ONE, -ONE), "ab", "may pad only"),
        (lambda key, progress: (ONE, ONE) if progress else 0, "ab", "traced number in Python at"),
        (lambda key, progress: (ONE, ONE), ["a b", "c"], "needs distinct tokens"),
    ],
)
def test_a_faulty_task_gets_one_line(make, tokens, message):
    jaxgpt.register_task("faulty", make, tokens)
    with pytest.raises(jaxgpt.UserError, match=f"^data.task 'faulty' .*{message}") as caught:
        jaxgpt.train(configure("faulty"))
    assert "\n" not in str(caught.value)


def test_examples_that_do_not_fit_are_refused_before_training():
    for options in {"digits": 9}, {"test_digits": 9}:
        with pytest.raises(jaxgpt.UserError, match="needs a context of 29 tokens"):
            jaxgpt.train(configure("addition", **options))
    assert not list(Path().iterdir())
