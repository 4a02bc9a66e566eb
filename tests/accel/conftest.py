import jax
import pytest

import jaxgpt


@pytest.fixture(scope="package")
def names():
    return jaxgpt.load_dataset(jaxgpt.Config().data)


@pytest.fixture
def patch(monkeypatch):
    """Compiled programs must not outlive the choices that they were traced under."""

    def apply(*arguments):
        monkeypatch.setattr(*arguments)
        jax.clear_caches()

    yield apply
    jax.clear_caches()
