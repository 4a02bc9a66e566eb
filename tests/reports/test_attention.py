import dataclasses
from pathlib import Path

import numpy as np
import pytest

from jaxgpt.data.tokenizers import WordTokenizer
from jaxgpt.errors import UserError
from jaxgpt.reports.attention import draw, save_attention
from jaxgpt.runs.inspection import Inspection

TOKENS = [r"$\oops{$", "<b>", "名", "\x1b"]


@pytest.fixture
def seen():
    attention = np.tril(np.random.default_rng(0).random((2, 3, 4, 4)))
    loss, probabilities = np.array([np.nan, 1, 2, 3]), np.full((4, 4), 0.25)
    return Inspection(
        TOKENS, np.arange(4), loss, probabilities, attention, 0, WordTokenizer(TOKENS)
    )


def test_each_map_shows_the_head_that_it_names(seen):
    maps = [axes for axes in draw(seen, [1], [2, 0]).axes if axes.images]
    assert [axes.get_title() for axes in maps] == ["layer 1, head 2", "layer 1, head 0"]
    for axes, head in zip(maps, (2, 0), strict=True):
        np.testing.assert_array_equal(axes.images[0].get_array().filled(0), seen.attention[1, head])
    labels = [label.get_text() for label in maps[0].get_yticklabels()]
    assert labels == [r"$\oops{$", "<b>", r"\u540d", r"\x1b"]


@pytest.mark.parametrize(("name", "start"), [("a.png", b"\x89PNG"), ("new/a.SVG", b"<?xml")])
def test_any_text_is_drawn_as_text(seen, name, start):
    save_attention(seen, name, [0], [0])
    assert Path(name).read_bytes().startswith(start)


def test_other_files_are_left_alone(seen):
    Path("names.txt").write_text("emma")
    with pytest.raises(UserError, match="png"):
        save_attention(seen, "names.txt")
    assert Path("names.txt").read_text() == "emma"


def test_a_model_without_attention_has_no_maps(seen):
    seen = dataclasses.replace(seen, attention=seen.attention[:, :0])
    save_attention(seen, "a.svg")
    assert "Likeliest" in (text := Path("a.svg").read_text()) and "Attention" not in text
