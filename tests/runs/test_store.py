import ast
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

import jaxgpt
from jaxgpt.engine.progress import Progress
from jaxgpt.runs.store import staged, store_run
from jaxgpt.storage.arrays import read_arrays, write_arrays

CONFIG = jaxgpt.preset("microgpt", {"train.steps": 20})


@pytest.fixture(scope="module")
def names():
    return jaxgpt.load_dataset(CONFIG.data)


@pytest.fixture(scope="module")
def params():
    return jaxgpt.gpt_init(jax.random.key(3), CONFIG.model)


@pytest.mark.parametrize("best_step", [None, 10])
def test_a_stored_model_is_an_ordinary_run(names, params, best_step):
    progress = Progress(step=20, valid_loss=3.0, best_step=best_step)
    facts = {"data_hash": names.digest, "known": names.known}
    store_run("run", CONFIG, names.tokenizer, params, progress, **facts)
    run = jaxgpt.load("run")
    chex.assert_trees_all_equal(run.params, params)
    assert (run.config, run.progress, run.status) == (CONFIG, progress, "ok")
    assert run.evaluate().tokens == names.valid.targets
    assert run.sample(count=1)[0].new is not None


def test_without_data_or_optimizer_it_says_what_it_lacks(names, params):
    run = store_run("run", CONFIG, names.tokenizer, params)
    with pytest.raises(jaxgpt.UserError, match="no data of its own; name a file"):
        run.evaluate()
    with pytest.raises(jaxgpt.UserError, match="--init run and another --out"):
        jaxgpt.train(CONFIG, "run")


def test_the_result_of_ones_own_loop_is_saved_as_a_run(names, params):
    saved = jaxgpt.save(params, CONFIG, names.tokenizer, "run")
    chex.assert_trees_all_equal(jaxgpt.load("run").params, params)
    assert [s.text for s in jaxgpt.load("run").sample()] == [s.text for s in saved.sample()]
    with pytest.raises(jaxgpt.UserError, match="shapes"):
        jaxgpt.save(params, jaxgpt.override(CONFIG, model={"layers": 2}), names.tokenizer, "other")


def test_nothing_is_replaced(names, params):
    Path("run").mkdir()
    Path("run/notes").write_text("mine")
    for out in ("run", "run/notes"):
        with pytest.raises(jaxgpt.UserError, match="already exists"):
            store_run(out, CONFIG, names.tokenizer, params)
    assert Path("run/notes").read_text() == "mine"


def test_an_interrupted_write_leaves_nothing():
    with pytest.raises(KeyboardInterrupt), staged(Path("out")) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert not list(Path().iterdir())


def test_threads_never_parse_the_headers_of_arrays_at_the_same_time(monkeypatch):
    """Early releases of Python 3.11 would now and then raise a SystemError."""
    parse, events = ast.literal_eval, []

    def slowly(text):
        events.append("enter")
        time.sleep(0.02)
        events.append("leave")
        return parse(text)

    write_arrays(Path("arrays"), {"a": np.ones(3)})
    monkeypatch.setattr(ast, "literal_eval", slowly)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(read_arrays, [Path("arrays")] * 4))
    assert events == ["enter", "leave"] * 4
