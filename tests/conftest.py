import json
import os
from pathlib import Path
from typing import NamedTuple

import jax
import pytest
from hypothesis import settings

import jaxgpt
from jaxgpt.cli.main import main

# Compiling takes most of the tests' time. With XLA_FLAGS set, even to nothing, it is done as usual.
QUICKLY = "--xla_backend_optimization_level=0"
QUICKLY += " --xla_cpu_use_fusion_emitters=false" if jax.__version_info__ < (0, 11) else ""
os.environ.setdefault("XLA_FLAGS", QUICKLY)
jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(request):
    """One cache for all tests and their subprocesses, apart from the user's own."""
    folder = str(request.config.cache.mkdir("compiled"))
    os.environ["JAX_COMPILATION_CACHE_DIR"] = folder
    jax.config.update("jax_compilation_cache_dir", folder)
    jaxgpt.enable_cache()
    jax.devices()  # Started now, so that no command run in this process divides the CPU.


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def reference():
    """Values computed by the source programs, by file name."""
    folder = Path(__file__).parent / "reference"
    return lambda name: json.loads((folder / name).read_bytes())


@pytest.fixture(scope="session")
def test_data():
    if "JAXGPT_TEST_DATA" not in os.environ:
        pytest.skip("JAXGPT_TEST_DATA is not set")
    return Path(os.environ["JAXGPT_TEST_DATA"])


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Run a command in this process. Its notes go to `caplog`."""

    def run(*arguments):
        capsys.readouterr()
        return Outcome(main(list(map(str, arguments))), *capsys.readouterr())

    return run
