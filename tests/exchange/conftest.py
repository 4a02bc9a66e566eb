import jax
import numpy as np
import pytest

import jaxgpt
from jaxgpt.data.tokenizers import fit_tokenizer
from jaxgpt.model.init import gpt_shapes
from jaxgpt.parts import with_options
from jaxgpt.runs.store import store_run

TEXT = "The owl's café, at 10:30, sells tea_pots & 茶!\n(Two owls) wait; a third asks: why?\n" * 3
SMALL = {"model": {"layers": 2, "width": 16, "heads": 2, "context": 16}, "data.vocab_size": 280}


@pytest.fixture
def text():
    return TEXT


@pytest.fixture
def make_run():
    """A small run in which every number is random, gains and biases too."""

    def make(preset="gpt2", settings=None, out="made"):
        config = jaxgpt.override(jaxgpt.preset(preset, SMALL), settings)
        tokenizer = fit_tokenizer(config.data, TEXT)
        config = with_options(jaxgpt.override(config, {"model.vocab_size": tokenizer.vocab_size}))
        draws = np.random.default_rng(0)
        params = jax.tree.map(
            lambda leaf: draws.normal(0, 0.5, leaf.shape).astype(np.float32),
            gpt_shapes(config.model),
        )
        return store_run(out, config, tokenizer, params)

    return make
