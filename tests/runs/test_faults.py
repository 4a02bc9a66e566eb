"""Damaged files, full disks, other processes and sudden death."""

import errno
import gc
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import chex
import orbax.checkpoint.experimental.v1 as ocp
import pytest

import jaxgpt
from jaxgpt.storage.arrays import ORBAX
from jaxgpt.storage.checkpoints import Checkpoints, named

CONFIG = jaxgpt.preset(train={"steps": 30, "save_every": 10})


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return jaxgpt.train(CONFIG, tmp_path_factory.mktemp("unbroken"))


@pytest.fixture
def newest(unbroken):
    """The last checkpoint of a copy of that run, in `run`."""
    shutil.copytree(unbroken.path, "run")
    return max(Path("run/checkpoints").iterdir())


def assert_resumes(folder, unbroken):
    run = jaxgpt.train(unbroken.config, folder)
    assert run.metrics == unbroken.metrics
    chex.assert_trees_all_equal(jaxgpt.load(folder).params, unbroken.params)


def flip(content, bit):
    return (int.from_bytes(content) ^ 1 << bit).to_bytes(len(content))


def test_damage_to_any_file_of_a_checkpoint_is_noticed(newest, caplog, monkeypatch):
    # Reading the arrays is most of the time, and no part of noticing.
    arrays = named({"params": jaxgpt.load("run").params})
    quick = ORBAX._replace(read=lambda path, wanted: arrays)
    monkeypatch.setattr("jaxgpt.runs.run.Checkpoints", lambda folder: Checkpoints(folder, quick))
    assert jaxgpt.load("run").step == 30
    chance = random.Random(0)
    for path in sorted(path for path in newest.rglob("*") if path.is_file()):
        whole = path.read_bytes()
        bits = chance.sample(
            range(8 * len(whole)), 100 if path.stem == "checksums" else whole > b""
        )
        for damaged in {whole[:-1], b"", None, *(flip(whole, bit) for bit in bits)} - {whole}:
            path.unlink() if damaged is None else path.write_bytes(damaged)
            caplog.clear()
            assert jaxgpt.load("run").step == 20, path
            assert f"{newest.name} is damaged" in caplog.text
            path.write_bytes(whole)


def test_training_goes_on_from_the_checkpoint_before_a_damaged_one(newest, unbroken, caplog):
    path = max(newest.rglob("*"), key=lambda path: path.stat().st_size)
    path.write_bytes(flip(path.read_bytes(), 1000))
    assert_resumes("run", unbroken)
    assert caplog.text.count("is damaged") == 1


def test_a_sound_run_saves_and_loads_in_silence(caplog):
    gc.collect()
    caplog.clear()
    jaxgpt.load(jaxgpt.train(CONFIG, "run").path)
    gc.collect()  # asyncio logs a task that was left unfinished only now.
    assert not [record for record in caplog.records if record.levelname != "INFO"]


def test_a_run_with_no_whole_checkpoint_is_not_started_afresh(newest):
    for path in newest.parent.glob("*/progress.json"):
        path.write_bytes(b"")
    with pytest.raises(jaxgpt.UserError, match="every checkpoint"):
        jaxgpt.train(CONFIG, "run")
    assert len(Path("run/metrics.jsonl").read_text().splitlines()) == 30


@pytest.mark.parametrize("content", [b"", b"[]", b"{}", b"\x93NUMPY\1"])
@pytest.mark.parametrize("name", ["manifest.json", "vocabulary.json", "documents.npy"])
def test_a_damaged_side_file_is_named(newest, name, content):
    Path("run", name).write_bytes(content)
    with pytest.raises(jaxgpt.UserError, match=name):
        jaxgpt.load("run").sample(count=0)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("config.toml", "layers = 1", "layers = 2", "does not hold the model"),
        ("config.toml", "\ntied = false", "\ntied = true", "does not hold the model"),
        ("manifest.json", '"format": 2', '"format": 99', "upgrade jaxgpt"),
    ],
)
def test_a_run_is_never_partly_loaded(newest, name, old, new, message):
    path = Path("run", name)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(jaxgpt.UserError, match=message):
        jaxgpt.load("run")


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (ocp, "save", ValueError("Failed: No space left on device [os_error_code='28'] [a: b]")),
        (os, "fsync", OSError(errno.ENOSPC, "No space left on device")),
        (Path, "write_bytes", OSError(errno.ENOSPC, "No space left on device")),
        (Path, "mkdir", OSError(errno.EROFS, "Read-only file system")),
    ],
    ids=["arrays", "sync", "small files", "read-only"],
)
def test_a_failed_write_is_explained_and_loses_nothing(owner, name, error, unbroken, monkeypatch):
    def fail(*arguments, **options):
        raise error

    jaxgpt.train(CONFIG, "run", stop_at=5)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, fail)
        with pytest.raises(jaxgpt.UserError, match=r"cannot write to run: .*(No space|Read-only)"):
            jaxgpt.train(CONFIG, "run")
    assert jaxgpt.load("run").step == 5
    assert_resumes("run", unbroken)


def test_a_checkpoint_is_not_begun_without_room_for_it(monkeypatch):
    disk = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk)
    with pytest.raises(jaxgpt.UserError, match=r"No space left for a checkpoint of [\d.]+ MB"):
        jaxgpt.train(CONFIG, "run")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("notes.txt", "mine"),
        ("config.toml", "seed = 1"),
        ("manifest.json", '{"name": "app"}'),
        ("manifest.json", '{"format": 1}'),
        ("manifest.json", "[1]"),
    ],
)
def test_a_folder_of_other_files_is_left_alone(name, content):
    Path("mine").mkdir()
    Path("mine", name).write_text(content)
    for out in "mine", f"mine/{name}":
        with pytest.raises(jaxgpt.UserError, match="--out"):
            jaxgpt.train(CONFIG, out)
    assert {path.name: path.read_text() for path in Path("mine").iterdir()} == {name: content}


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere every path is Unicode")
def test_a_path_that_is_not_utf8_is_refused():
    with pytest.raises(jaxgpt.UserError, match="not UTF-8"):
        jaxgpt.train(CONFIG, os.fsdecode(b"caf\xe9"))


def test_a_checkpoint_that_is_replaced_while_it_is_read(newest, unbroken, monkeypatch):
    load = ocp.load

    def replace_and_load(path, target):
        if newest.exists():
            newest.rename(newest.with_name("0000000040"))
        return load(path, target)

    monkeypatch.setattr(ocp, "load", replace_and_load)
    chex.assert_trees_all_equal(jaxgpt.load("run").params, unbroken.params)


def test_death_before_any_rename_loses_nothing(unbroken, monkeypatch):
    """Copies of the directory stand for what a kill at that moment would leave."""
    copies = []

    def copying(rename):
        def copy_and_rename(*arguments):
            copies.append(shutil.copytree("run", f"copy{len(copies)}"))
            return rename(*arguments)

        return copy_and_rename

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", copying(Path.rename))
        patch.setattr(Path, "replace", copying(Path.replace))
        jaxgpt.train(CONFIG, "run")
    assert len(copies) >= 6
    for copy in copies:
        assert_resumes(copy, unbroken)


def test_a_live_run_is_readable_locked_and_survives_kills():
    steps, chance = 20_000, random.Random(0)
    command = [sys.executable, "-m", "jaxgpt", "train", "--out", "run"]
    command += ["--train.steps", str(steps), "--train.save-every", "100"]
    unbroken = jaxgpt.train(jaxgpt.preset(train={"steps": steps}), "unbroken")

    def saved():
        return max(Path("run/checkpoints").glob("0*"), default=None)

    for _ in range(3):
        before = saved()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as trainer:
            try:
                while saved() == before:
                    assert trainer.poll() is None
                    time.sleep(0.01)
                with pytest.raises(jaxgpt.UserError, match="in use by another process"):
                    jaxgpt.train(unbroken.config, "run")
                assert 0 < jaxgpt.load("run").step < steps
                time.sleep(chance.uniform(0, 0.2))
            finally:
                trainer.kill()
    assert_resumes("run", unbroken)


def test_a_model_that_cannot_fit_is_refused_before_anything_is_written():
    for changes in {"model.width": 2**20}, {"train.batch": 2**30}, {"model.layers": 2**30}:
        with pytest.raises(jaxgpt.UserError, match=r"needs about [\d,.]+ GB.*lower"):
            jaxgpt.train(jaxgpt.preset("microgpt", changes), "run")
    assert not Path("run").exists()


@pytest.mark.parametrize("line", [0, 3])
def test_a_damaged_line_of_metrics_is_named(newest, line):
    lines = (path := Path("run/metrics.jsonl")).read_bytes().splitlines(keepends=True)
    lines[line] = bytes(5) + lines[line][5:]
    path.write_bytes(b"".join(lines))
    for read in (lambda: jaxgpt.train(CONFIG, "run"), lambda: jaxgpt.load("run").metrics):
        with pytest.raises(jaxgpt.UserError, match=r"metrics\.jsonl.*restore it"):
            read()


def test_a_renamed_copy_of_kept_weights_is_passed_over(newest):
    for name in "10", "10-backup":
        Path("run/weights", name).mkdir(parents=True)
    with pytest.raises(jaxgpt.UserError, match=r"no weights at step 7; it has 10$"):
        jaxgpt.load("run", step=7)
