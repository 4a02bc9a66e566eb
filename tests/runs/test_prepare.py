import errno
import gzip
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import jaxgpt
from jaxgpt.config import Data
from jaxgpt.data import reading, survey
from jaxgpt.data.corpus import SPLITS
from jaxgpt.data.load import load_dataset
from jaxgpt.data.subwords import BpeTokenizer
from jaxgpt.errors import UserError
from jaxgpt.runs import prepare as module
from jaxgpt.runs.prepare import prepare

DOCUMENTS = [f"Story {n}.\nThe café\u2028is 中文 for {n * n} cats 🐈" for n in range(40)]
TEXT = "\n\n".join(DOCUMENTS)
LINES = [json.dumps({"id": 1, "text": text}, ensure_ascii=False) for text in DOCUMENTS]
JSONL = "\n".join(LINES) + "\n"


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def parquet(columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), sink := pyarrow.BufferOutputStream(), 7)
    return sink.getvalue().to_pybytes()


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.name != ".lock"}


def opened(folder):
    return load_dataset(Data(str(folder), "stream"))


def text_of(folder):
    data = opened(folder)
    ids = np.concatenate([data.train.tokens, data.test.tokens, data.valid.tokens])
    return data.tokenizer.decode(ids).replace(reading.END, "\n")


@pytest.fixture(autouse=True)
def short_passages(monkeypatch):
    monkeypatch.setattr(reading, "PASSAGE", 50)


@pytest.mark.parametrize("tokenizer", ["bpe", "byte", "char"])
@pytest.mark.parametrize("split", ["content", "end"])
def test_a_prepared_file_equals_the_file_read_whole(tokenizer, split):
    write("a.txt", "\ufeff" + TEXT.replace("\n", "\r\n").replace("é", "e\u0301"))
    made = prepare("a.txt", "out", tokenizer=tokenizer, vocab_size=300, split=split)
    mapped, whole = (
        opened("out"),
        load_dataset(Data("a.txt", "stream", tokenizer, 300, split=split)),
    )
    assert mapped.tokenizer.describe() == whole.tokenizer.describe()
    for name in SPLITS:
        np.testing.assert_equal(tuple(getattr(mapped, name)), tuple(getattr(whole, name)))
        assert made.splits[name] == len(getattr(whole, name).tokens)
    assert split == "content" or text_of("out") == TEXT


def test_training_on_the_folder_equals_training_on_the_file(cli):
    write("a.txt", TEXT)
    made = cli("prepare", "a.txt", "--out", "my [corpus]", "--data.vocab-size", 300, "--json")
    assert made.json["tokens"] == sum(made.json["splits"].values())
    flags = ["--preset", "microgpt", "--train.steps", 30, "--json"]
    same = ["--data.mode", "stream", "--data.tokenizer", "bpe", "--data.vocab-size", 300]
    assert cli("train", "my [corpus]", *flags, "--out", "mapped").status == 0
    assert cli("train", "a.txt", *flags, *same, "--out", "whole").status == 0
    mapped, whole = jaxgpt.load("mapped"), jaxgpt.load("whole")
    assert mapped.metrics == whole.metrics
    assert mapped.evaluate(split="test") == whole.evaluate(split="test")
    assert (mapped.config.data.tokenizer, mapped.config.data.vocab_size) == ("bpe", 300)
    assert "already tokenized" in cli("train", "my [corpus]", "--data.tokenizer", "byte").err

    # More text for the same model.
    prepare(write("b.txt", "Other cats.\n" * 30), "more", tokenizer="mapped/vocabulary.json")
    assert cli("eval", "mapped", "more", "--json").json["tokens"] == opened("more").valid.targets
    prepare("b.txt", "other")
    assert "another tokenizer" in cli("eval", "mapped", "other").err


FORMS = {
    "plain.jsonl": JSONL,
    "windows.JSONL": "\ufeff" + "\r\n".join(LINES),
    "joined.ndjson": "".join(f"\ufeff{line}  \n\n" for line in LINES),
    "escaped.json": "\r".join(json.dumps({"x": np.nan, "text": text}) for text in DOCUMENTS),
    "gaps.jsonl": '{"text": null}\n{"text": ""}\n' + JSONL + '{"text": " "}',
    "padded.jsonl": JSONL.replace('"}', '\\u0000"}'),
    "strings.jsonl": "\n".join(map(json.dumps, DOCUMENTS)),
    "packed.json.gz": gzip.compress(JSONL.encode()),
    "table.parquet": parquet({"text": [None, *DOCUMENTS]}),
}


@pytest.mark.parametrize("name", FORMS)
def test_records_are_documents(name):
    made = prepare(write(name, FORMS[name]), "out", vocab_size=300, split="end")
    assert text_of("out") == "<|endoftext|>".join(DOCUMENTS)
    assert made.documents == len(DOCUMENTS)


def test_field_and_encoding():
    write("a.jsonl", JSONL.replace('"text"', '"body"').encode("utf-16"))
    prepare("a.jsonl", "out", tokenizer="char", field="body", encoding="utf-16", split="end")
    assert text_of("out") == "\n".join(DOCUMENTS)


def test_a_folder_is_read_in_order_without_hidden_or_prepared_files():
    for name in ("b.txt", "a/z.md", "a/y", ".git/x", ".DS_Store"):
        write(f"in/{name}", f"<{name}>")
    write("in/c.txt.gz", gzip.compress(b"<c>"))
    write("in/a/empty.txt", "")
    for _ in range(2):
        prepare([write("z.txt", "<first>"), "in"], "in/out", tokenizer="byte", split="end")
        assert text_of("in/out") == "<first>\n<a/y>\n<a/z.md>\n<b.txt>\n<c>"


def test_held_out_parts_and_the_sample_are_bounded(monkeypatch):
    monkeypatch.setattr(survey, "SAMPLE_BYTES", 600)
    text = "cat " * 500 + "dog " * 500 + "zebra " * 100
    made = prepare(write("a.txt", text), "out", valid=0.4, test=0.4, held_out=300, split="end")
    data = opened("out")
    for part in (data.valid, data.test):
        assert data.tokenizer.decode(part.tokens) == "zebra " * 50
    assert [len(data.tokenizer.encode(word)) for word in (" cat", " dog", "zebr")] == [1, 1, 4]
    assert made.splits["train"] < 1010
    kept = survey.Survey(reading.passages([text]), Data(tokenizer="bpe"), 300).sample
    assert 250 < sum(len(passage) for _, passage in kept) <= 600


def prose(seed, words, letters="abcdefgh"):
    draws = random.Random(seed)
    return " ".join("".join(draws.choices(letters, k=5)) for _ in range(words))


def records(name, texts):
    return write(name, "\n".join(map(json.dumps, texts)))


def split_texts(folder):
    data = opened(folder)
    texts = (data.tokenizer.decode(getattr(data, name).tokens) for name in SPLITS)
    return [text.replace(reading.END, "\n") for text in texts]


@pytest.mark.parametrize("held_out", [1500, 10**6])
def test_records_stay_whole_and_come_from_every_source(held_out):
    first, second = ([f"{name}{prose(n, 8)}" for n in range(600)] for name in "AB")
    sources = [records("a.jsonl", first), records("b.jsonl", second + first[::2])]
    prepare(sources, "out", tokenizer="char", held_out=held_out)
    train, valid, test = (text.splitlines() for text in split_texts("out"))
    assert sorted(train + valid + test) == sorted(first + second + first[::2])
    assert len({*train}) + len({*valid}) + len({*test}) == 1200
    for part in (valid, test):
        assert 0.25 < np.mean([record[0] == "A" for record in {*part}]) < 0.75
        size = len("\n".join(part))
        assert size <= held_out and size == pytest.approx(min(held_out, 3750), rel=0.12)


def test_copies_that_a_split_has_no_room_for_are_not_trained_on():
    texts = [prose(n, 8) for n in range(60)]
    prepare(records("a.jsonl", texts * 20), "out", tokenizer="char", held_out=300)
    train, valid, test = split_texts("out")
    assert 0 < len(valid) <= 300 and 0 < len(test) <= 300
    assert {*train.splitlines()} == {*texts} - {*valid.splitlines(), *test.splitlines()}


def test_long_documents_are_cut_and_stay_apart():
    alphabets = ["abcd", "efgh", "ijkl"]
    sources = [write(f"{name}.txt", prose(0, 3000, name)) for name in alphabets]
    prepare(sources, "out", tokenizer="char", valid=0.2, test=0.2)
    for text in split_texts("out"):
        assert ["".join(sorted({*line} - {" "})) for line in text.splitlines()] == alphabets


def test_bpe_learns_from_the_training_part_alone():
    write("a.txt", prose(0, 2000))
    prepare("a.txt", "out", vocab_size=600, valid=0.3)
    learned = BpeTokenizer.fit([split_texts("out")[0]], 600)
    assert opened("out").tokenizer.describe() == learned.describe()


@pytest.mark.parametrize("preset", ["gpt2", "nanogpt"])
@pytest.mark.parametrize("split", ["content", "end"])
def test_a_preset_takes_the_split_of_the_folder(cli, preset, split):
    assert cli("prepare", write("a.txt", TEXT), "--out", "out", "--data.split", split).status == 0
    assert jaxgpt.configure("out", preset=preset).data.split == split


def test_a_folder_of_format_1_opens_and_its_command_repeats_and_repairs_it(cli):
    shutil.copytree(Path(__file__).parents[1] / "stored/format-1/corpus", "out")
    before = contents("out")
    assert text_of("out") == "\n".join(DOCUMENTS)
    assert jaxgpt.configure("out").data.split == "end"
    command = ("prepare", write("a.jsonl", JSONL), "--out", "out", "--data.tokenizer", "char")
    result = cli(*command)
    assert result.status == 0 and contents("out") == before
    assert "split was 'end'" in cli(*command, "--data.split", "content").err
    del before["prepared.json"]
    for _ in range(2):
        Path("out/valid.bin").unlink()
        assert cli(*command).out == result.out
        assert contents("out").items() >= before.items()


BAD = {
    "a.jsonl": (JSONL + '{"text": "cut', r"line 41 of .*a\.jsonl is not JSON"),
    "b.jsonl": ('{"body": "x", "id": 1}', "no field 'text' .it has 'body'.*--data.field"),
    "c.jsonl": ('{"text": 7}', "not text"),
    "d.json": ('[\n {"text": "x"},\n]', "line [23] .* not JSON"),
    "e.jsonl": ('{"text": "x\\ud83d"}', "line 1 .* half of a character"),
    "f.jsonl": ('{"text": ""}', "no text"),
    "g.txt": ("café au lait".encode("cp1252"), r"--data\.encoding"),
    "h.txt": (b"ab\0cd", "binary"),
    "i.txt.gz": (gzip.compress(TEXT.encode())[:-20], r"cannot read .*i\.txt\.gz"),
    "j.parquet": (b"not parquet", "as Parquet"),
    "k.parquet": (parquet({"body": ["x"], "id": [1]}), "--data.field"),
    "l.parquet": (parquet({"text": [1]}), "not text"),
    "m.txt": ("x", "needs 2"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_names_its_cause_and_blocks_nothing(name):
    content, message = BAD[name]
    with pytest.raises(UserError, match=message):
        prepare(write(name, content), "out")
    assert prepare(write("good.txt", TEXT), "out", tokenizer="byte").tokens == len(TEXT.encode())


def test_nothing_is_overwritten():
    made = prepare(write("in/a.txt", TEXT), "out")
    before, inode = contents("out"), Path("out/train.bin").stat().st_ino
    assert prepare("in", "out") == made
    with pytest.raises(UserError, match="tokenizer was 'bpe'"):
        prepare("in", "out", tokenizer="byte")
    with pytest.raises(UserError, match="has changed"):
        prepare(write("b.txt", TEXT + "."), "out")
    with pytest.raises(UserError, match="holds other files"):
        prepare("b.txt", "in")
    assert (contents("out"), Path("out/train.bin").stat().st_ino) == (before, inode)
    assert contents("in") == {"a.txt": TEXT.encode()}


@pytest.mark.parametrize("name", ["train.bin", "test.bin", "vocabulary.json"])
def test_damage_is_noticed_and_repaired(name):
    prepare(write("a.txt", TEXT), "out")
    before = contents("out")
    write(f"out/{name}", before[name][:-1] + bytes([before[name][-1] ^ 64]))
    with pytest.raises(UserError, match=f"{name} is missing or damaged"):
        opened("out")
    prepare("a.txt", "out")
    assert contents("out") == before


def test_a_source_that_changes_meanwhile_is_refused(monkeypatch):
    fit = survey.Survey.fit_tokenizer
    monkeypatch.setattr(
        survey.Survey, "fit_tokenizer", lambda s: write("a.txt", TEXT * 2) and fit(s)
    )
    with pytest.raises(UserError, match="changed while"):
        prepare(write("a.txt", TEXT), "out")


def test_a_full_disk_leaves_no_large_file(monkeypatch):
    def full(path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(module, "sync", full)
    with pytest.raises(UserError, match="cannot write to out"):
        prepare(write("a.txt", TEXT), "out")
    assert list(contents("out")) == ["prepared.json"]


# Prepares into out0, out1, ... and dies just before its first, second, ... change to each folder.
KILLED = """
import itertools, os, signal, sys
import tokenizers
from jaxgpt.runs.prepare import prepare

def die_at(changes):
    def hook(event, args):
        if event in ("open", "os.rename") and str(args[0]).startswith("out") and not next(changes):
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)

for moment in itertools.count():
    if not os.fork():
        die_at(itertools.count(-moment))
        prepare("a.jsonl", f"out{moment}")
        os._exit(0)
    if os.waitstatus_to_exitcode(os.wait()[1]) != -signal.SIGKILL:
        break
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs fork and SIGKILL")
def test_a_kill_at_any_moment_then_the_same_command_equals_an_unbroken_run():
    prepare(write("a.jsonl", JSONL), "unbroken")
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", KILLED], check=True, env=environment)
    folders = list(itertools.takewhile(Path.exists, (Path(f"out{n}") for n in itertools.count())))
    assert len(folders) > 20
    for folder in folders[:-1]:
        with pytest.raises(UserError, match="jaxgpt prepare"):
            opened(folder)
    for folder in folders:
        prepare("a.jsonl", folder)
        assert contents(folder) == contents("unbroken")
