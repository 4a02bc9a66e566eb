from pathlib import Path

import jax
import numpy as np
import pytest

import jaxgpt

OPTION = "jax_compilation_cache_dir"


@pytest.fixture
def cache_in():
    def use(folder):
        jax.config.update(OPTION, folder)
        jaxgpt.enable_cache()

    before = jax.config.values[OPTION]
    yield use
    use(before)


@pytest.fixture
def hits(caplog):
    """Run a program as a new process would, and tell whether it came from the cache."""

    def run():
        caplog.clear()
        with jax.log_compiles():
            assert float(jax.jit(lambda x: 3 * x + 1)(np.float32(2))) == 7
        return "cache hit" in caplog.text

    return run


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-9], lambda b: b[:99] + bytes([b[99] ^ 1]) + b[100:]],
    ids=["empty", "truncated", "flipped"],
)
def test_a_damaged_entry_is_replaced_without_a_warning(cache_in, hits, damage):
    cache_in("cache")
    assert [hits(), hits()] == [False, True]
    [entry] = Path("cache").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [hits(), hits()] == [False, True]


def test_a_folder_that_cannot_be_written_does_no_harm(cache_in, hits):
    Path("file").touch()
    cache_in("file/cache")
    assert [hits(), hits()] == [False, False]


def test_the_default_is_the_users_cache_folder(cache_in, hits, tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / name)
    cache_in(None)
    hits()
    assert len(list(Path("jaxgpt/compiled").iterdir())) == 1
