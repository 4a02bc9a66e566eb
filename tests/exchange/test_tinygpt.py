import json
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

import jaxgpt
from jaxgpt.exchange.tinygpt import to_matrices
from jaxgpt.runs.directory import RunDirectory
from jaxgpt.storage.checkpoints import Checkpoints

UNITS = {"letter": "char", "word": "word"}


@pytest.fixture
def source(reference):
    """Writes the source's text and its exports, and gives its recorded values."""
    values = reference("tinygpt.json")
    Path("text.txt").write_bytes(values["text"].encode())
    for unit in UNITS:
        Path(f"{unit}.json").write_text(json.dumps(reference(values[unit]["export_file"])))
    return values


def state_of(run):
    state = jaxgpt.init_state(run.config)
    wanted = jax.eval_shape(lambda: {"params": state.params, "optimizer": state.optimizer})
    arrays, [progress] = Checkpoints(RunDirectory(run.path).checkpoints).load(lambda _: wanted)
    return state._replace(**arrays, step=np.int32(progress.step))


def assert_close(path, expected, rtol=0.0, atol=0.0):
    found = json.loads(Path(path).read_bytes())
    assert found["steps"] == expected["steps"]
    for part in "wms":
        assert list(found[part]) == list(expected[part])
        for name, matrix in expected[part].items():
            np.testing.assert_allclose(found[part][name], matrix, rtol=rtol, atol=atol)


@pytest.mark.parametrize("unit", UNITS)
def test_an_export_of_the_source_goes_in_and_out(cli, source, unit):
    flags = ["--data.tokenizer", UNITS[unit], "--out", "run", "--json"]
    assert cli("import", f"{unit}.json", "text.txt", *flags).json["step"] == 50
    run, forward = jaxgpt.load("run"), source[unit]["forward"]
    assert run.tokenizer.pieces == source[unit]["vocab"]
    logits = jaxgpt.gpt_apply(run.params, np.array(forward["ids"]), run.config.model)
    probabilities = jax.nn.softmax(logits / forward["temperature"])
    np.testing.assert_allclose(probabilities, forward["probs"], atol=1e-5)
    cli("export", "run", "--format", "tinygpt", "--out", "again.json")
    assert_close("again.json", json.loads(Path(f"{unit}.json").read_bytes()), rtol=1e-7, atol=1e-37)


def test_given_the_same_windows_training_continues_as_in_the_source(source):
    """Through the JSON at step 25 of the source's 50."""
    case = source["letter"]
    zeros = {name: np.zeros_like(w).tolist() for name, w in case["initial_weights"].items()}
    start = {"w": case["initial_weights"], "m": zeros, "s": zeros, "steps": 0}
    Path("0.json").write_text(json.dumps(start))
    losses, ids = [], np.array(case["ids"])
    for first in (0, 25):
        run = jaxgpt.import_run(f"{first}.json", f"run{first}", "text.txt")
        state = state_of(run)
        for starts in case["train"]["window_starts"][first : first + 25]:
            rows = ids.take(np.add.outer(starts, np.arange(case["T"] + 1)), mode="wrap")
            state, metrics = jaxgpt.train_step(state, jaxgpt.Batch(rows[:, :-1], rows[:, 1:]))
            losses.append(float(metrics.loss))
        arrays = {"params": state.params, "optimizer": state.optimizer}
        run.progress.step = int(state.step)
        Checkpoints(RunDirectory(run.path).checkpoints).save(arrays, [run.progress])
        jaxgpt.export_run(run.path, f"{first + 25}.json", "tinygpt")
    np.testing.assert_allclose(losses, case["train"]["losses"], atol=1e-5)
    assert_close("50.json", json.loads(Path("letter.json").read_bytes()), atol=1e-5)


# The wider model is past the size up to which the moments are one vector.
@pytest.mark.parametrize("width", [16, 64])
def test_train_goes_on_from_an_import_as_if_unbroken(cli, source, width):
    def train(out, *more):
        flags = ["--preset", "tinygpt", "--model.width", width, "--sample.count", 0]
        flags += ["--data.valid", 0, "--data.test", 0]
        assert cli("train", "text.txt", *flags, "--train.steps", 9, "--out", out, *more).status == 0
        return jaxgpt.load(out)

    jaxgpt.export_run(train("unbroken", "--stop-at", 4), "4.json", "tinygpt")
    jaxgpt.import_run("4.json", "run", "text.txt")
    train("run", "--stop-at", 6)
    with Path("run/metrics.jsonl").open("a") as file:  # As after a kill between checkpoints.
        file.write('{"step":7,"loss":0,"lr":0}\n')
    run, unbroken = train("run"), train("unbroken")
    chex.assert_trees_all_equal(run.params, unbroken.params)
    assert run.metrics == unbroken.metrics[4:]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["word.json"], "holds no vocabulary"),
        (["word.json", "text.txt"], "give --data.tokenizer word"),
        (["letter.json", "word.json"], "give the text it was trained on"),
        (["letter.json", "text.txt", "--data.tokenizer", "byte"], "char or word"),
        (["absent.json", "text.txt"], "check the path"),
        (["m.safetensors", "text.txt"], "only TinyGPT"),
    ],
)
def test_a_mistake_names_its_remedy(cli, source, arguments, message):
    outcome = cli("import", *arguments, "--out", "run")
    assert outcome.status == 1 and message in outcome.err and not Path("run").exists()


@pytest.mark.parametrize(
    ("part", "matrix", "message"),
    [
        ("w", [[0.0] * 16] * 15 + [[0.0]], "not an array"),
        ("m", [[0.0]], r"is \(1, 1\), not \(16, 16\)"),
        ("w", [[1e300] * 16] * 16, "not finite"),
        ("s", [[-1.0] * 16] * 16, "negative"),
    ],
)
def test_a_damaged_matrix_is_refused(source, part, matrix, message):
    export = json.loads(Path("letter.json").read_bytes())
    export[part]["q"] = matrix
    Path("bad.json").write_text(json.dumps(export))
    with pytest.raises(jaxgpt.UserError, match=message):
        jaxgpt.import_run("bad.json", "run", "text.txt")


def test_text_that_the_model_has_seen_is_not_held_out(source, caplog):
    run = jaxgpt.import_run("letter.json", "run", "text.txt")
    assert run.evaluate().loss is None and run.evaluate(split="test").loss is None
    assert jaxgpt.import_run("letter.json", "own", "text.txt", {"data.test": 0.1}).config.data.test
    assert "not new" in caplog.text


def test_the_vocabulary_is_of_the_untidied_text(source, caplog):
    Path("text.txt").write_bytes(source["text"].replace("y", "\r").encode())
    assert "\r" in jaxgpt.import_run("letter.json", "run", "text.txt").tokenizer.pieces
    assert "cannot resume" in caplog.text


def test_a_model_without_moments_is_exported_at_step_0(make_run, caplog):
    run = make_run("tinygpt", {"model.layers": 1, "model.heads": 1})
    found = json.loads(jaxgpt.export_run(run, "m.json", "tinygpt").read_bytes())
    assert (found["w"], found["steps"]) == (to_matrices(run.params), 0)
    assert not np.any(found["s"]["tok"]) and "no Adam moments" in caplog.text


def test_another_architecture_is_refused_by_name(make_run):
    with pytest.raises(jaxgpt.UserError, match=r"model\.layers is 2 and must be 1"):
        jaxgpt.export_run(make_run("tinygpt"), "m.json", "tinygpt")
