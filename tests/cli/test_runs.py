"""`train`, `sample` and `eval`, as a user meets them."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import jaxgpt

JAXGPT = [sys.executable, "-m", "jaxgpt"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return jaxgpt.train(out=tmp_path_factory.mktemp("run"))


def test_the_main_job(cli, run):
    outcome = cli("train", "--json")
    result = outcome.json
    assert (outcome.status, outcome.err) == (0, "")
    assert (result["status"], result["step"], result["parameters"]) == ("ok", 1000, 4192)
    assert Path(result["run"]).parent == Path("runs")
    assert result["valid_loss"] == run.valid_loss < 2.45
    assert result["train_loss"] == run.train_loss and result["tokens_per_second"] > 0
    assert result["samples"] == [sample.text for sample in run.sample()]
    assert result["new"] + result["in_training_data"] == len(result["samples"]) == 20
    assert cli("train", "--out", result["run"], "--json").json == result
    text = cli("train", "--out", result["run"]).out
    assert text.splitlines()[:20] == result["samples"] and f"{run.valid_loss:.4f}" in text


def test_stopping_at_100_and_going_on_equals_one_run(cli, run):
    assert cli("train", "--out", "run", "--stop-at", 100, "--json").json["status"] == "stopped"
    assert cli("train", "--out", "run").status == 0
    assert Path("run/metrics.jsonl").read_bytes() == (run.path / "metrics.jsonl").read_bytes()


def test_flags_become_settings(cli):
    flags = "--optim.lr .5 --train.steps 2_000 --optim.weight_decay=1e-3 --train.eval-every epoch"
    flags += " --model.embedding-norm --model.tied false --sample.stop 007 --seed 3"
    assert cli("train", "--out", "run", "--stop-at", 0, *flags.split()).status == 0
    assert jaxgpt.load("run").config == jaxgpt.preset(
        seed=3,
        optim={"lr": 0.5, "weight_decay": 0.001},
        train={"steps": 2000, "eval_every": "epoch"},
        sample={"stop": "007"},
    )


def test_divergence_is_reported_and_fails(cli):
    outcome = cli("train", "--optim.lr", 1e30, "--json")
    assert (outcome.status, outcome.json["status"]) == (1, "diverged")
    assert outcome.json["valid_loss"] is None
    assert "diverged at step 2" in outcome.err


def test_sample(cli, run):
    flags = ["sample", run.path, "--prompt", "an", "--count", 3, "--length", 9, "--seed", 5]
    expected = run.sample(prompt="an", count=3, length=9, seed=5)
    assert cli(*flags).out.split() == ["an" + sample.text for sample in expected]
    for printed, sample in zip(cli(*flags, "--json").json["samples"], expected, strict=True):
        assert (printed["text"], printed["tokens"]) == (sample.text, sample.tokens)
        assert printed["probabilities"] == sample.probabilities
    assert cli(*flags, "--top-k", 1).out == cli(*flags, "--temperature", 0).out


def test_eval(cli, run):
    assert cli("eval", run.path, "--json").json["loss"] == run.valid_loss
    test = cli("eval", run.path, "--split", "test", "--json").json
    found = run.evaluate(split="test")
    assert test == found._asdict() | {"accuracy": found.accuracy} and test["loss"] != run.valid_loss
    Path("two.txt").write_text("anna\r\n\r\nbo\r\n")
    assert cli("eval", run.path, "two.txt", "--json").json["tokens"] == 8


def test_text_cannot_drive_the_terminal(cli):
    Path("list.txt").write_text("\x1b[2Jabcdefghijklmnopqrstuvw")
    flags = ["--preset", "microgpt", "--data.valid", 0, "--data.test", 0]
    out = cli("train", "list.txt", *flags, "--out", "run").out
    assert "\\x1b[2J" in out and "\x1b" not in out
    assert cli("sample", "run", "--json").json["samples"][0]["text"].startswith("\x1b[2J")


def test_help_loads_no_jax():
    command = [sys.executable, "-X", "importtime", *JAXGPT[1:], "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--model.width" in done.stdout
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "jaxgpt.cli.main" in loaded and not loaded & {"jax", "numpy"}


def test_text_is_utf8_whatever_the_locale():
    Path("list.txt").write_bytes("渡し船éabcdefghijklmnopqrstuv".encode())
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    flags = ["list.txt", "--preset", "microgpt", "--data.valid", "0", "--data.test", "0", "--json"]
    done = subprocess.run([*JAXGPT, "train", *flags], env=os.environ | plain, capture_output=True)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout.decode())
    assert result["samples"][0].startswith("渡し船é")
    assert "船" in jaxgpt.load(result["run"]).tokenizer.pieces


@pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
def test_a_terminal_shows_progress_and_sigterm_saves():
    import pty
    import termios

    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    os.set_blocking(screen, False)
    command = [*JAXGPT, "train", "--out", "run", "--train.steps", "100000000"]
    shown, deadline = b"", time.monotonic() + 120
    with (
        os.fdopen(screen, "rb", buffering=0) as reader,
        os.fdopen(terminal, "wb") as stderr,
        subprocess.Popen(command, stderr=stderr) as trainer,
    ):
        while b"tokens/s" not in shown and trainer.poll() is None and time.monotonic() < deadline:
            time.sleep(0.02)
            shown += reader.read() or b""
        trainer.terminate()
        assert trainer.wait() == 128 + signal.SIGTERM
        shown += reader.read() or b""
    run = jaxgpt.load("run")
    assert b"loss" in shown and f"Saved at step {run.step}".encode() in shown
    assert len(run.metrics) == run.step > 0


def test_a_loss_that_rises_but_stays_finite_is_a_divergence(cli):
    outcome = cli("train", "--optim.lr", 30, "--json")
    assert (outcome.status, outcome.json["status"]) == (1, "diverged")
    assert "its loss rose from" in outcome.err and not outcome.json["samples"]


def test_options_are_flags(cli):
    Path("idea.py").write_text(
        "import jaxgpt\n"
        "options = {'low_slope': 0.1, 'taps': 1, 'gated': False, 'mode': 'a'}\n"
        "jaxgpt.register_activation('flagged', lambda x, low_slope, **_: x * low_slope, options)\n"
    )
    train = [
        "train",
        "--plugin",
        "idea.py",
        "--model.activation",
        "flagged",
        "--stop-at",
        "0",
        "--sample.count",
        "0",
    ]
    flags = "--options.low-slope -0.5 --options.taps=3 --options.gated true --options.mode b"
    assert cli(*train, *flags.split(), "--out", "run").status == 0
    options = jaxgpt.load("run").config.options
    assert options == {"low_slope": -0.5, "taps": 3, "gated": True, "mode": "b"}
    assert "did you mean 'taps'" in cli(*train, "--options.tap", 2).err
    assert "expected int" in cli(*train, "--options.taps", 2.5).err


def test_step_opens_the_weights_that_were_kept(cli, run):
    assert cli("train", "--train.keep-every", 100, "--stop-at", 200, "--out", "kept").status == 0
    assert cli("train", "--stop-at", 100, "--out", "short").status == 0
    for command in ("sample", "eval", "inspect"):
        early = cli(command, "kept", "--step", 100, "--json").json
        assert early == cli(command, "short", "--json").json != cli(command, "kept", "--json").json
        assert "it has 100, 200" in cli(command, "kept", "--step", 7).err
    assert "train.keep_every" in cli("sample", run.path, "--step", 100).err


@pytest.mark.skipif(os.name == "nt", reason="needs a POSIX shell")
@pytest.mark.parametrize(
    ("command", "closing", "status"),
    [("sample RUN", "", 1), ("sample RUN", ">&-", 0), ("--help", "", 1)],
)
def test_a_closed_stdout_gives_no_traceback(run, command, closing, status):
    reader, writer = os.pipe()
    os.close(reader)  # As `head` does once it has its lines.
    words = [str(run.path) if word == "RUN" else word for word in command.split()]
    shell = ["env", "-u", "PYTHONUNBUFFERED", "sh", "-c", f'"$@" {closing}', "sh", *JAXGPT, *words]
    done = subprocess.run(shell, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert done.returncode == status
    assert "Traceback" not in done.stderr and "Error" not in done.stderr
