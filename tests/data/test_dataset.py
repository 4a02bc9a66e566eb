"""Reading and splitting."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxgpt
from jaxgpt.config import Data

CLEAN = "zoë\nanna lee\nbjörn\n"
UNTIDY = {
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "byte-order mark": "\ufeff" + CLEAN,
    "decomposed": CLEAN.replace("ë", "e\u0308"),
}
UNTIDY_LISTS = {
    "blank lines": "\n" + CLEAN.replace("\n", "\n \n"),
    "spaces": CLEAN.replace("\n", " \t\n "),
    "no last newline": CLEAN.rstrip(),
}
shares = st.sampled_from([0, 0.05, 0.1, 0.3])


def load(content, **settings):
    Path("data.txt").write_bytes(content.encode() if isinstance(content, str) else content)
    return jaxgpt.load_dataset(Data(path="data.txt", **settings))


def texts(dataset):
    splits = dataset.train, dataset.valid, dataset.test
    return [dataset.tokenizer.decode(split.tokens.tolist()) for split in splits]


@pytest.mark.parametrize(
    ("mode", "name"),
    [("stream", name) for name in UNTIDY] + [("lines", name) for name in UNTIDY | UNTIDY_LISTS],
)
def test_untidy_files_give_the_same_data(mode, name):
    clean, untidy = load(CLEAN, mode=mode), load((UNTIDY | UNTIDY_LISTS)[name], mode=mode)
    assert (texts(untidy), untidy.digest) == (texts(clean), clean.digest)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-32"])
def test_another_encoding_is_refused_until_it_is_named(encoding):
    with pytest.raises(jaxgpt.UserError, match=r"not utf-8.*--data\.encoding"):
        load(CLEAN.encode(encoding))
    assert load(CLEAN.encode(encoding), encoding=encoding).digest == load(CLEAN).digest


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("", {}, "empty"),
        ("\ufeff \r\n\n", {}, "empty"),
        (b"PK\3\4\0\0", {}, "binary"),
        ("a", {"mode": "stream", "valid": 0, "test": 0}, "has 1 tokens? and needs 2"),
        ("anna\n" * 9, {"valid": 0.999, "test": 0}, "--data.valid 0"),
        (CLEAN, {"encoding": "klingon"}, "data.encoding 'klingon'"),
        (CLEAN, {"tokenizer": "chars"}, "did you mean 'char'"),
    ],
)
def test_unusable_data_says_why(content, settings, message):
    with pytest.raises(jaxgpt.UserError, match=message):
        load(content, **settings)


@given(st.lists(st.text("abé", min_size=1, max_size=3)), shares, shares, st.randoms())
def test_a_line_is_split_by_its_content_alone(more, valid, test, random):
    lines = [f"line{n}" for n in range(20)]
    before = [set(text.split()) for text in texts(load("\n".join(lines), valid=valid, test=test))]
    lines += more * 2
    random.shuffle(lines)
    after = [text.split() for text in texts(load("\n".join(lines), valid=valid, test=test))]
    assert sorted(line for part in after for line in part) == sorted(lines)
    assert sum(len(set(part)) for part in after) == len(set(lines))
    assert all(old <= set(new) for old, new in zip(before, after, strict=True))
    assert (valid or not after[1]) and (test or not after[2])


@pytest.mark.parametrize("tokenizer", ["char", "byte", "word"])
@given(text=st.text("abé船 .\n"), valid=shares, test=shares)
def test_a_stream_runs_train_test_validation(tokenizer, text, valid, test):
    text = "a b c d e " + text
    dataset = load(text, mode="stream", tokenizer=tokenizer, valid=valid, test=test, split="end")
    joined = [*dataset.train.tokens, *dataset.test.tokens, *dataset.valid.tokens]
    assert joined == list(dataset.tokenizer.encode(text))


def test_the_last_tenth_is_held_out_as_nanogpt_does():
    train, valid, test = texts(
        load("a" * 904 + "b" * 101, mode="stream", valid=0.1, test=0, split="end")
    )
    assert (train, valid, test) == ("a" * 904, "b" * 101, "")


def test_the_bundled_names():
    dataset = jaxgpt.load_dataset(Data())
    counts = [len(text.split()) for text in texts(dataset)]
    assert (sum(counts), dataset.tokenizer.vocab_size) == (29_910, 27)
    assert [count / sum(counts) for count in counts] == pytest.approx([0.9, 0.05, 0.05], abs=0.005)


def test_the_end_of_a_list_can_be_held_out():
    lines = [f"day{n}" for n in range(20)]
    parts = texts(load("\n".join(lines), split="end", valid=0.1, test=0.15))
    assert [part.split() for part in parts] == [lines[:15], lines[18:], lines[15:18]]


@pytest.mark.parametrize("ending", ["", "\nzoe\n"])
def test_a_vast_line_of_a_list_is_refused_by_number(cli, ending):
    names = "anna\r\n\r\n" * 20_000
    assert load(names + "x" * 2**16 + ending).train.targets
    Path("data.txt").write_bytes((names + "x" * (2**16 + 1) + ending).encode())
    outcome = cli("train", "data.txt", "--stop-at", 0)
    assert outcome.status == 1 and "line 40001 of" in outcome.err
    assert "65,536" in outcome.err and "--data.mode stream" in outcome.err
    assert jaxgpt.load_dataset(Data("data.txt", "stream")).train.targets


@pytest.mark.parametrize(
    ("text", "mode"), [(CLEAN, "lines"), ("The ferry leaves the pier. " * 9 + "\nEnd.", "stream")]
)
def test_the_preset_suits_the_file_and_is_named(text, mode, caplog):
    caplog.set_level("INFO", "jaxgpt")
    Path("data.txt").write_bytes(text.encode())
    assert jaxgpt.configure("data.txt").data.mode == mode
    assert {"lines": "preset lines", "stream": "preset text"}[mode] in caplog.text
