"""Several devices, which are virtual, and several processes, which are real and on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest

import jaxgpt

COMMAND = (sys.executable, "-m", "jaxgpt")
TRAIN = (
    *("train", "--preset", "makemore", "--model.layers", "1", "--model.width", "16"),
    *("--model.dropout", "0.1", "--train.batch", "12", "--train.keep", "best"),
    *("--train.eval-every", "10", "--sample.count", "0", "--json"),
)


def on_devices(count, *arguments):
    env = os.environ | {"JAX_NUM_CPU_DEVICES": str(count)}
    return json.loads(subprocess.check_output([*COMMAND, *arguments], env=env))


def assert_alike(first, second):
    a, b = jaxgpt.load(first), jaxgpt.load(second)
    np.testing.assert_allclose(*([line["loss"] for line in r.metrics] for r in (a, b)), atol=2e-5)
    assert a.valid_loss == pytest.approx(b.valid_loss, abs=2e-5)
    np.testing.assert_allclose(a.params["token"], b.params["token"], atol=1e-4)


def test_the_layout_changes_only_rounding_and_a_checkpoint_moves_between_layouts(cli):
    train = (*TRAIN, "--train.steps", "30")
    assert cli(*train, "--out", "one").status == 0
    on_devices(4, *train, "--out", "moved", "--train.sharding", "full", "--stop-at", "12")
    on_devices(2, *train, "--out", "moved", "--stop-at", "21")
    assert cli(*train, "--out", "moved").json["step"] == 30
    assert_alike("one", "moved")
    # Those steps really were sharded: each device holds little over a quarter of the state.
    script = """
import jax, jaxgpt
from jaxgpt.accel.placement import Layout
from jaxgpt.engine.trainer import Trainer
config = jaxgpt.configure(config_file="moved/config.toml", settings={"train.sharding": "full"})
dataset = jaxgpt.load_dataset(config.data)
trainer = Trainer([config], dataset, Layout.of(config.train, config.model, dataset.train))
trainer.begin()
list(trainer.run(1))
leaves = jax.tree.leaves(trainer.state)
print(sum(x.addressable_shards[0].data.size for x in leaves) / sum(x.size for x in leaves))
"""
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    assert 0.25 < float(subprocess.check_output([sys.executable, "-c", script], env=env)) < 0.3


def test_too_many_devices_are_refused(cli):
    assert "sees only" in cli("train", "--train.devices", len(jax.devices()) + 1).err


@pytest.fixture
def pair():
    """Start a command as two processes."""
    started = []

    def start(*arguments):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        flags = ("--coordinator", address, "--processes", "2", "--process-id")
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.extend(subprocess.Popen([*COMMAND, *arguments, *flags, i], **options) for i in "01")
        return started[-2:]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def finish(processes):
    outputs = [process.communicate(timeout=120) for process in processes]
    return [process.returncode for process in processes], outputs


def wait_for(pattern, processes):
    deadline = time.monotonic() + 120
    while not list(Path().glob(pattern)):
        assert time.monotonic() < deadline
        assert all(process.poll() is None for process in processes), finish(processes)
        time.sleep(0.02)


def test_two_processes_stop_together_survive_a_death_and_equal_one(pair, cli):
    train = (
        *TRAIN,
        "--train.steps",
        "100000",
        "--train.save-every",
        "10",
        "--train.sharding",
        "full",
    )
    processes = pair(*train, "--out", "two")
    wait_for("two/checkpoints/0*", processes)
    sockets = psutil.Process(processes[0].pid).net_connections()
    assert {s.laddr.ip.removeprefix("::ffff:") for s in sockets if s.status == "LISTEN"} == {
        "127.0.0.1"
    }
    processes[1].send_signal(signal.SIGTERM)
    statuses, outputs = finish(processes)
    assert statuses == [143, 143], outputs
    stopped = jaxgpt.load("two")
    assert len(stopped.metrics) == stopped.step > 0

    processes = pair(*train, "--out", "two")
    while jaxgpt.load("two").step == stopped.step:
        assert processes[0].poll() is None
        time.sleep(0.05)
    processes[1].kill()
    assert finish(processes)[0][0] != 0

    last = str(jaxgpt.load("two").step + 5)
    statuses, outputs = finish(pair(*train, "--out", "two", "--stop-at", last))
    assert statuses == [0, 0], outputs
    assert json.loads(outputs[0][0])["step"] == int(last)
    assert outputs[1][0] == ""
    assert cli(*train, "--out", "one", "--stop-at", last).status == 0
    assert_alike("one", "two")


def test_two_processes_share_a_sweep(pair, cli):
    Path("s.toml").write_text('preset = "microgpt"\nseeds = 8\nset.train.steps = 20\n')
    statuses, outputs = finish(pair("sweep", "s.toml", "--out", "two", "--json"))
    assert statuses == [0, 0], outputs
    assert json.loads(outputs[0][0])["trained"] == 8
    assert cli("sweep", "s.toml", "--out", "one").status == 0
    scores = ([r.valid_loss for r in jaxgpt.load_study(out).results] for out in ("one", "two"))
    np.testing.assert_allclose(*scores, atol=1e-5)


def test_a_signal_to_one_process_stops_a_whole_sweep(pair):
    Path("s.toml").write_text(
        'preset = "microgpt"\nseeds = 4\nset.train = {steps = 3000000, save_every = 5000}\n'
    )
    processes = pair("sweep", "s.toml", "--out", "two")
    wait_for("two/plan.json", processes)
    for cohort in json.loads(Path("two/plan.json").read_bytes())[:2]:  # One for each process.
        wait_for(f"two/cohorts/{cohort['name']}/checkpoints/0*", processes)
    processes[1].send_signal(signal.SIGTERM)
    statuses, outputs = finish(processes)
    assert statuses == [143, 143], outputs


@pytest.mark.skipif(sys.platform != "linux", reason="sets Linux's address-space limit")
def test_a_model_that_would_pass_a_memory_cap_is_refused():
    train = [*COMMAND, "train", "--model.width", "4096", "--model.layers", "4"]
    capped = ["sh", "-c", 'ulimit -v 8000000; exec "$@"', "sh", *train]
    done = subprocess.run(capped, capture_output=True, text=True)
    assert done.returncode == 1
    assert "training needs about 16.5 GB" in done.stderr
