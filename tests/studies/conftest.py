import csv
from pathlib import Path

import pytest

import jaxgpt
from jaxgpt.data.reading import BUNDLED_NAMES


@pytest.fixture
def names(tmp_path):
    path = tmp_path / "names.txt"
    path.write_text("\n".join(BUNDLED_NAMES.read_text().split()[::40]))
    return path


@pytest.fixture
def small(names):
    """The shared part of a quick study."""
    return {"preset": "microgpt", "set": {"data.path": str(names), "train.steps": 40}}


@pytest.fixture
def sweep(small):
    def run(out="study", set=(), **design):
        study = small | {"set": small["set"] | dict(set)}
        return jaxgpt.sweep(study, out, report=False, **design)

    return run


@pytest.fixture
def compare(small):
    def run(out="study", set=(), **design):
        study = small | {"set": small["set"] | dict(set)}
        return jaxgpt.compare(study, out, report=False, **{"seeds": 4, "tune_seeds": 2} | design)

    return run


@pytest.fixture
def rows():
    def read(study="study"):
        return list(csv.DictReader((Path(study) / "results.csv").read_text().splitlines()))

    return read
