from pathlib import Path

import numpy as np
import pytest

import jaxgpt
from jaxgpt.cli.inspection import column, shade


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return jaxgpt.train(None, tmp_path_factory.mktemp("inspect"), stop_at=200)


def test_json_holds_the_arrays(cli, run):
    seen = jaxgpt.inspect(run.path, "emm")
    answer = cli("inspect", run.path, "--prompt", "emm", "--top", 99, "--json").json
    assert answer["tokens"] == ["\n", "e", "m", "m"]
    assert answer["loss"] == [None, *seen.loss[1:].tolist()]
    assert answer["attention"] == seen.attention.tolist()
    probabilities = [one["probability"] for one in answer["next"]]
    assert probabilities == sorted(seen.probabilities[-1].tolist(), reverse=True)
    assert answer["next"][0]["token"] == run.tokenizer.decode([seen.probabilities[-1].argmax()])
    one = cli("inspect", run.path, "--prompt", "emm", "--head", 2, "--json").json
    np.testing.assert_array_equal(one["attention"], seen.attention[:, 2:3])


def test_text_and_picture(cli, run):
    seen = jaxgpt.inspect(run, "emm")
    out = cli("inspect", run.path, "--prompt", "emm", "--head", 1, "--picture", "a.png").out
    assert f"{seen.next()[0].probability:.2%}" in out and f"{seen.loss[3]:.4f}" in out
    rows = [line.split()[1] for line in out.splitlines()[-4:]]
    assert rows == ["".join(map(shade, seen.attention[0, 1, t, : t + 1])) for t in range(4)]
    assert Path("a.png").exists()


def test_labels_line_up_and_cannot_drive_a_terminal():
    assert column(["名前", " a", "\x1b"]) == ["  名前  ", "  ␣a    ", "  \\x1b  "]
    assert column(["e\u0301", "ab"]) == ["  e\u0301   ", "  ab  "]


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--layer", 1], "no layer 1"), (["--top", 0], "--top"), (["--prompt", "É"], "'É'")],
)
def test_mistakes_get_one_line(cli, run, flags, words):
    outcome = cli("inspect", run.path, *flags)
    assert outcome.status == 1 and words in outcome.err and not outcome.out


def test_a_block_without_attention(cli):
    jaxgpt.register_block("still", lambda model: {}, lambda p, x, view, model: x)
    jaxgpt.train(jaxgpt.preset(model={"block": "still"}), "run", stop_at=0)
    outcome = cli("inspect", "run", "--prompt", "emm", "--picture", "a.svg")
    assert outcome.status == 0 and "no attention" in outcome.out and Path("a.svg").exists()
    assert cli("inspect", "run", "--json").json["attention"] == [[]]
    assert "no head 0; its block has no attention" in cli("inspect", "run", "--head", 0).err


def test_grouped_queries_have_a_map_for_each_query_head(cli):
    jaxgpt.train(jaxgpt.preset(model={"kv_heads": 2}), "run", stop_at=0)
    assert "layer 0 head 3" in cli("inspect", "run", "--prompt", "emm").out
    attention = np.array(cli("inspect", "run", "--prompt", "emm", "--json").json["attention"])
    np.testing.assert_allclose(attention.sum(-1), np.ones((1, 4, 4)), rtol=1e-5)
