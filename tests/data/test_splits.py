"""Held-out passages of running text."""

import hashlib
import itertools
import random
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxgpt
from jaxgpt.config import Data
from jaxgpt.data import marks, reading
from jaxgpt.data.dataset import split_stream

FEW_WORDS = 64
seeds = st.integers(0, 10**6)


def english(seed, length):
    draws = random.Random(seed)
    words = (
        "".join(draws.choices("etaoinshré", k=draws.randint(1, 8))) + draws.choice("       \n")
        for _ in range(length // 4)
    )
    return "".join(words)[:length]


def unspaced(letters):
    return lambda seed, length: "".join(random.Random(seed).choices(letters, k=length))


HANZI = "".join(map(chr, range(0x4E00, 0x4E60)))
WRITERS = {"english": english, "chinese": unspaced(HANZI + "，。" * 4), "dna": unspaced("ACGT")}
writers = st.sampled_from(list(WRITERS.values()))


def split(text, **settings):
    return split_stream(text, Data(mode="stream", **settings))


def leak(text):
    """How many distinct stretches of 24 characters of a held-out split another split has too."""
    train, valid, test = ({t[i : i + 24] for i in range(len(t) - 24)} for t in split(text))
    return max(len(valid & train), len(test & (train | valid)))


@given(writers, seeds, st.sampled_from([1000, 5000, 30_000]), st.sampled_from([0.02, 0.05, 0.3]))
def test_every_character_has_one_split_and_the_shares_hold(write, seed, length, share):
    text = write(seed, length)
    train, valid, test = split(text, valid=share)
    assert Counter(train + valid + test) == Counter(text)
    assert valid and test and not text.startswith(train + test)
    if length >= 30_000:
        assert [len(valid), len(test)] == pytest.approx([share * length, 0.05 * length], rel=0.15)


def test_a_share_of_zero_holds_nothing_out():
    text = english(0, 5000)
    assert split(text, valid=0, test=0) == [text, "", ""]
    assert not split(text, test=0)[2]


@given(writers, seeds, st.sampled_from([(30_000, 2), (5000, 3), (2000, 40)]), st.booleans())
def test_a_text_written_many_times_does_not_leak(write, seed, shape, newline):
    length, copies = shape
    assert leak((write(seed, length) + "\n" * newline) * copies) < FEW_WORDS


@given(writers, seeds)
def test_a_repeated_chapter_does_not_leak(write, seed):
    chapter = write(seed, 3000)
    assert leak(chapter.join(write(seed + n, 5000) for n in range(1, 5)) + chapter) < FEW_WORDS


def test_held_out_text_comes_from_all_over():
    story, licence = english(0, 200_000), english(1, 20_000).upper()
    for part in split(story + licence)[1:]:
        assert sum(map(str.isupper, part)) < 0.3 * len(part)


def test_passages_are_long_and_end_at_the_ends_of_lines():
    lines = [f"{n} {line}" for n, line in enumerate(english(0, 300_000).splitlines())]
    valid = split("\n".join(lines))[1]
    assert {*valid.splitlines()} <= {*lines}
    numbers = [int(line.split()[0]) for line in valid.splitlines()]
    seams = sum(after != before + 1 for before, after in itertools.pairwise(numbers))
    assert len(valid) / seams > 300


def test_an_edit_moves_little():
    text = english(0, 100_000)
    before, after = ({*split(t)[1].splitlines()} for t in (text, english(1, 700) + text))
    assert len(before & after) > 0.8 * len(before)


@given(seeds)
def test_no_word_or_character_is_cut(seed):
    text = english(seed, 3000).replace("\n", " ")
    assert Counter(word for part in split(text) for word in part.split()) == Counter(text.split())
    clusters = ["क\u093f", "👩\u200d🔬", "👍🏽", "x\u0301\u0323", "y", "z"]
    for part in split(unspaced(clusters)(seed, 2000)):
        for cluster in clusters:
            part = part.replace(cluster, "")
        assert not part


@given(writers, seeds)
def test_untidy_text_has_the_same_passages(write, seed):
    """A tokenizer.json takes the text as it is."""
    text = write(seed, 3000)
    untidy = "\ufeff" + text.replace("\n", "\r\n").replace("é", "e\u0301")
    assert list(map(reading.tidy, split(untidy))) == split(text)


@pytest.mark.parametrize("max_marks", [1000, 10**6])
def test_the_size_of_the_blocks_changes_nothing(monkeypatch, max_marks):
    monkeypatch.setattr(marks, "MAX_MARKS", max_marks)
    text = english(0, 30_000) * 2
    whole = split(text)
    monkeypatch.setattr(reading, "PASSAGE", 20)
    assert split(text) == whole and leak(text) < 150


@pytest.mark.parametrize("tokenizer", ["char", "word", "byte"])
@pytest.mark.parametrize(
    "text", ["a b c", "the same phrase " * 500, WRITERS["dna"](0, 2000) + " a b"]
)
def test_any_text_leaves_something_to_train_on(text, tokenizer):
    Path("a.txt").write_text(text)
    assert jaxgpt.load_dataset(Data("a.txt", "stream", tokenizer)).train.targets


def test_one_phrase_repeated_gets_a_note(caplog):
    assert all(split("the same phrase " * 500)) and "repetitive" in caplog.text


def test_the_splits_never_change():
    """A stored run finds its splits again from the text alone."""
    text = reading.BUNDLED_NAMES.read_text(encoding="utf-8")
    parts = [*split(text), *split(text[:9000].replace("\n", "") * 2)]
    assert hashlib.sha256("|".join(parts).encode()).hexdigest()[:16] == "ea8393c4564b8a1a"
