import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxgpt
from jaxgpt.config import Data
from jaxgpt.data.tokenizers import fit_tokenizer, restore_tokenizer

texts = st.text(min_size=1)


def fit(kind, text, mode="stream"):
    return fit_tokenizer(Data(tokenizer=kind, mode=mode), text)


@pytest.mark.parametrize("kind", ["char", "byte"])
@given(text=texts)
def test_text_comes_back_exactly(kind, text):
    tokenizer = fit(kind, text)
    ids = tokenizer.encode(text).tolist()
    assert tokenizer.decode(ids) == text
    assert max(ids) < tokenizer.vocab_size
    assert sum(map(tokenizer.count_bytes, ids)) == len(text.encode())


@given(st.text(st.characters(codec="utf-8", exclude_characters="\u180e")))
def test_words_lose_nothing_but_spaces(text):
    tokenizer = fit("word", text)
    ids = tokenizer.encode(text).tolist()
    decoded = tokenizer.decode(ids)
    assert "".join(decoded.split()) == "".join(text.split())
    assert tokenizer.encode(decoded).tolist() == ids


@pytest.mark.parametrize("kind", ["char", "word", "byte"])
@given(text=texts, mode=st.sampled_from(["lines", "stream"]))
def test_a_stored_tokenizer_is_the_same(kind, text, mode):
    tokenizer = fit(kind, text, mode)
    stored = restore_tokenizer(json.loads(json.dumps(tokenizer.describe())))
    assert stored.encode(text).tolist() == tokenizer.encode(text).tolist()
    assert (stored.vocab_size, stored.boundary) == (tokenizer.vocab_size, tokenizer.boundary)


@given(texts, st.characters(codec="utf-8"))
def test_an_unknown_character_is_named(text, stranger):
    tokenizer = fit("char", text.replace(stranger, ""), "lines")
    if stranger != "\n":
        with pytest.raises(jaxgpt.UserError) as error:
            tokenizer.encode(text + stranger)
        assert repr(stranger) in str(error.value)


@pytest.mark.parametrize("kind", ["char", "word"])
@pytest.mark.parametrize("size", [255, 256, 257, 65_535, 65_536, 65_537])
def test_ids_do_not_wrap(kind, size):
    text = ("" if kind == "char" else " ").join(map(chr, range(0x10000, 0x10000 + size)))
    assert fit(kind, text).encode(text).tolist() == list(range(size))


def test_half_a_character_decodes_to_a_mark():
    assert fit("byte", "é").decode([0x61, 0xC3]) == "a\ufffd"
