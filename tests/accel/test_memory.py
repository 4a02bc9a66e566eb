"""What training takes, what the process may have, and what happens in between."""

import gc
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

import jaxgpt
from jaxgpt.accel import machine, memory, programs
from jaxgpt.engine.trainer import Trainer
from jaxgpt.training.loss import Objective, total_loss


def working_bytes(model, rows, objective):
    ids = jax.ShapeDtypeStruct((rows, model.context), jnp.int32)
    params = jax.eval_shape(lambda: jaxgpt.gpt_init(jax.random.key(0), model))
    step = jax.jit(jax.grad(lambda p, batch: total_loss(p, batch, model, objective).prediction))
    return step.lower(params, jaxgpt.Batch(ids, ids)).compile().memory_analysis().temp_size_in_bytes


def test_a_large_vocabulary_never_holds_all_its_logits():
    model = jaxgpt.preset(model={"vocab_size": 50_000, "context": 256}).model
    assert working_bytes(model, 16, Objective()) < 4 * 16 * 256 * 50_000 / 2


def test_rematerialisation_saves_memory():
    model = jaxgpt.preset(model={"layers": 12, "context": 128}).model
    saving, plain = (working_bytes(model, 8, Objective(remat=on)) for on in (True, False))
    assert saving < plain / 3


@pytest.fixture
def cgroups(monkeypatch, tmp_path):
    """Make this process a member of some control groups, with these files."""

    def join(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "membership")
    return join


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": "1000"}),
        (
            "0::/jobs/7",
            {"memory.max": "max", "jobs/7/memory.max": "1000", "jobs/8/memory.max": "5"},
        ),
        ("0::/jobs/7", {"jobs/memory.max": "1000", "jobs/7/memory.max": "2000"}),
        ("3:cpu:/other\n2:memory:/job", {"memory/job/memory.limit_in_bytes": "1000"}),
    ],
    ids=["container", "own group", "a group above", "version 1"],
)
def test_the_processs_own_control_group_limits_its_memory(cgroups, membership, files):
    cgroups(membership, files)
    assert machine.memory_bytes.__wrapped__() == 1000


@pytest.mark.parametrize(("quota", "limited"), [("50000 100000", True), ("max 100000", False)])
def test_a_quota_limits_the_cores(cgroups, quota, limited):
    free = machine.core_count.__wrapped__()
    cgroups("0::/job", {"job/cpu.max": quota})
    assert machine.core_count.__wrapped__() == (1 if limited else free)


def test_the_compiled_step_decides_what_the_cheap_bound_would_pass(monkeypatch):
    Path("text.txt").write_text("abcdefghijklmnopqrstuvwxyz" * 2000)
    settings = {"model.context": 4096, "model.dropout": 0.1, "train.batch": 4}
    config = jaxgpt.preset("microgpt", settings, data={"path": "text.txt", "mode": "stream"})
    assert memory.needed_bytes(config, 4, 4096) + memory.RUNTIME_BYTES < 2e9
    monkeypatch.setattr(memory, "available_bytes", lambda: 2e9)
    with pytest.raises(jaxgpt.UserError, match=r"needs about \d+\.\d GB of memory and 2\.0 GB"):
        jaxgpt.train(config, "run", stop_at=0)
    assert not Path("run").exists()


def test_running_out_anyway_is_one_line(monkeypatch, cli):
    monkeypatch.setattr(Trainer, "advance", lambda *_: jnp.zeros(2**50).block_until_ready())
    outcome = cli("train")
    assert (outcome.status, outcome.err.count("\n")) == (1, 1)
    assert "memory ran out" in outcome.err


@pytest.mark.skipif(sys.platform != "linux", reason="counts Linux's memory maps")
def test_any_number_of_programs_takes_only_so_many_memory_maps():
    """A process with too many of them is killed."""

    def maps_after(sizes):
        for size in sizes:
            programs.Program(lambda x: jnp.tanh(x).sum(), programs.Tuning())(np.ones(size))
        gc.collect()
        return len(psutil.Process().memory_maps(grouped=False))

    full = programs.MAX_PROGRAMS
    assert maps_after(range(100, 100 + full)) + full > maps_after(range(200, 200 + full))


def test_the_cheap_bound_shares_a_sharded_model_between_its_devices():
    large = {"model.layers": 48, "model.width": 1600, "model.heads": 25, "train.remat": True}
    config = jaxgpt.preset("gpt2", large | {"train.sharding": "full", "model.vocab_size": 50_257})
    one_copy = 4 * jaxgpt.count_parameters(config.model)
    assert memory.needed_bytes(config, 1, 1024, devices=8) < one_copy
    assert memory.needed_bytes(config, 1, 1024, devices=1) > 3 * one_copy
