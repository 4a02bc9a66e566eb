"""Files as people have them, read by the one reader."""

import csv
import gzip
import io
import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxgpt
from jaxgpt.config import Data
from jaxgpt.data import reading, records
from jaxgpt.data.corpus import SPLITS
from jaxgpt.data.files import load_split, read_content
from jaxgpt.data.reading import END
from jaxgpt.data.sources import separated

NAMES = ["zoë", "lee, anna", 'jo "j"', "a;b", *(f"name{n}" for n in range(40))]
ROWS = [("id", "name"), *enumerate(NAMES)]
OBJECTS = [{"id": number, "name": name} for number, name in ROWS[1:]]
STORIES = [f"Story {n}.\n\nIt had {n * n} cats in it." for n in range(60)]


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def table(rows, **options):
    csv.writer(text := io.StringIO(), **options).writerows(rows)
    return text.getvalue()


def parquet(objects):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(objects), sink := io.BytesIO())
    return sink.getvalue()


def load(path, **settings):
    return jaxgpt.load_dataset(Data(path, **settings))


def texts(dataset):
    return [dataset.tokenizer.decode(getattr(dataset, name).tokens) for name in SPLITS]


FORMS = {
    "a.csv": table(ROWS),
    "excel.CSV": "\ufeff" + table([(), ("", ""), *ROWS, ("", "")], delimiter=";"),
    "quoted.csv": table(ROWS, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "capitals.csv": table([("ID", "Name "), *ROWS[1:]]),
    "a.tsv.gz": gzip.compress(table(ROWS, delimiter="\t").encode()),
    "a.jsonl": "\n".join(map(json.dumps, OBJECTS)),
    "array.json": "\n" + json.dumps(OBJECTS, indent=2),
    "a.parquet": parquet(OBJECTS),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_format_gives_the_data_of_the_plain_list(name):
    plain = load(write("plain.txt", "\n".join(NAMES)))
    assert load(write(name, FORMS[name]), field="name").digest == plain.digest
    with pytest.raises(jaxgpt.UserError, match=r"(?i)it has 'id', 'name ?'.*--data\.field"):
        load(name)
    jaxgpt.prepare(name, "out", tokenizer="char", field="name", valid=0, test=0)
    assert texts(load("out", mode="stream"))[0] == END.join(NAMES)


def test_a_single_column_or_one_called_text_needs_no_flag(caplog):
    caplog.set_level("INFO", "jaxgpt")
    assert read_content(Data(write("a.csv", table(row[1:] for row in ROWS)))) == NAMES
    assert "Reading the field 'name'" in caplog.text
    content = table([("id", "text"), *ROWS[1:], (99, "")])
    assert read_content(Data(write("b.dat", content), format="csv")) == NAMES
    assert "left out: 1, from line 46 of b.dat" in caplog.text


@given(
    st.lists(st.text('ab ,;"\t\n', min_size=1).filter(str.strip), min_size=1),
    st.sampled_from(",;\t"),
)
def test_any_table_reads_back(cells, delimiter):
    write("a.csv", table([("id", "text"), *enumerate(cells)], delimiter=delimiter))
    assert read_content(Data("a.csv", "stream")) == END.join(cells)


BAD = {
    "title.csv": ("My names\n" + table(ROWS[:1] + ROWS[5:], delimiter=";"), {}, "line 1 .* title"),
    "report.csv": ("My names\n\nname\nanna", {}, "line 1 .* title"),
    "titled.csv": ("Exported today\ntext\nanna", {}, "line 1 .* title"),
    "echo.csv": ("Rivers of Europe\nRiver\nRhine", {}, "line 1 .* title"),
    "comment.csv": ("# Exported\nname\nanna", {}, "line 1 .* title"),
    "padded.csv": ("My names,\n" + table(ROWS), {"field": "name"}, "line 1 .* title"),
    "ragged.csv": ('id,text\n1,"a\nb"\n2,lee, anna', {"mode": "stream"}, "line 4 .* 3 cells"),
    "open.csv": ('id,text\n1,"a\n2,b', {}, "line 2 .* quotes"),
    "twice.csv": ("text,text\na,b", {}, "more than one field"),
    "header.csv": ("id,text\n", {}, "empty"),
    "keys.jsonl": ('{"a": "x"}\n{"b": "y"}', {}, "line 2 .* no field 'a'"),
    "break.json": ('["a", "b\\nc"]', {}, "item 2 .* line break"),
    "plain.txt": ("a\nb", {"field": "name"}, "plain text.*--data.format"),
    "none.txt": ("1+1=2\n\n1+2", {"answer_after": "="}, "line 3 .* no '='"),
    "empty.txt": ("1+1=2\r\n1+2= \r\n", {"answer_after": "="}, "line 2 .* empty answer"),
    "null.jsonl": ('{"q": "x", "a": null}', {"answer_field": "a"}, "line 1 .* empty answer"),
    "unmarked.csv": ("q,a\n(1),*2\n(1)*,3", {"answer_field": "a"}, "line 3 .*line 2 .* mark"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_names_its_place_and_cause(name):
    content, settings, message = BAD[name]
    with pytest.raises(jaxgpt.UserError, match=message):
        load(write(name, content), **settings)


def test_a_record_may_have_line_breaks_unless_the_model_ends_examples_at_one():
    plain, broken = (
        jaxgpt.configure(write(name, f"q,a\nx,1\n{prompt},2"), {"data.answer_field": "a"})
        for name, prompt in (("plain.csv", "yz"), ("broken.csv", '"y\nz"'))
    )
    assert jaxgpt.load_dataset(broken).tokenizer.end != "\n"
    with pytest.raises(jaxgpt.UserError, match=r"line 3 .* line break"):
        jaxgpt.load_dataset(broken, jaxgpt.load_dataset(plain).tokenizer)


def test_input_past_a_limit_is_refused(monkeypatch):
    monkeypatch.setattr(reading, "MAX_BYTES", 1000)
    for name in ("a.txt.gz", "a.jsonl.gz"):
        with pytest.raises(jaxgpt.UserError, match="over 1 GiB"):
            load(write(name, gzip.compress(b'"abc"\n' * 1000)))
    assert jaxgpt.prepare("a.txt.gz", "out", tokenizer="byte").tokens == 6000
    monkeypatch.setattr(records, "MAX_RECORD", 100)
    with pytest.raises(jaxgpt.UserError, match=r"array .* over the limit"):
        load(write("a.json", json.dumps(NAMES, indent=0)))


def test_files_and_folders_are_read_in_order_without_the_held_out_file():
    write("in/b.jsonl", '"c"')
    write("in/a.txt", "b")
    settings = {"data.valid": write("in/valid.txt", "d")}
    config = jaxgpt.configure([write("z.txt", "a"), "in"], settings)
    assert read_content(config.data) == ["a", "b", "c"]


@pytest.mark.parametrize("tokenizer", ["char", "byte", "bpe"])
@pytest.mark.parametrize("between", ["\n<|endoftext|>\n", "\r\n\r\n<|endoftext|> \r\n"])
def test_stories_are_documents_with_a_boundary_of_their_own(tokenizer, between):
    settings = {"data.tokenizer": tokenizer, "data.vocab_size": 300}
    config = jaxgpt.configure(write("a.txt", between.join([*STORIES, ""])), settings)
    assert read_content(config.data) == END.join(STORIES)
    whole = jaxgpt.load_dataset(config)
    count = sum((getattr(whole, n).tokens == whole.tokenizer.boundary).sum() for n in SPLITS)
    assert count == len(STORIES) - 1
    jaxgpt.prepare("a.txt", "out", tokenizer=tokenizer, vocab_size=300)
    np.testing.assert_equal(load("out", mode="stream").train.tokens, whole.train.tokens)
    assert "<|endoftext|>" in read_content(Data("a.txt", "stream", separator=""))


@given(st.lists(st.sampled_from(["a\n", "\n", "--\n", "a--\n", "--\r\n"])))
def test_documents_do_not_depend_on_where_blocks_end(lines):
    def joined(blocks):
        return [(number, letter) for number, text in separated(blocks, "--") for letter in text]

    assert joined(lines) == joined(["".join(lines)])


@pytest.mark.parametrize("mode", ["lines", "stream"])
def test_held_out_files_are_whole_splits_and_count_in_the_hash(mode, caplog):
    write("a.txt", "\n".join(NAMES))
    files = {"valid": write("v.csv", "text\nßa"), "test": write("t.txt", "name1")}
    dataset = load("a.txt", mode=mode, **files)
    assert [text.strip() for text in texts(dataset)] == ["\n".join(NAMES), "ßa", "name1"]
    assert ("1 of the 1 items in data.test" in caplog.text) == (mode == "lines")
    write("t.txt", "name2")
    assert load("a.txt", mode=mode, **files).digest != dataset.digest


def test_prepare_takes_held_out_files(cli):
    files = ("--data.valid", write("v.txt", "ß text"), "--data.test", 0)
    command = ("prepare", write("a.txt", "some text"), "--data.tokenizer", "char", *files)
    assert cli(*command, "--out", "out").status == 0
    assert texts(jaxgpt.load_dataset(jaxgpt.configure("out"))) == ["some text", "ß text", ""]
    write("v.txt", "other")
    assert "has changed" in cli(*command, "--out", "out").err


@pytest.mark.parametrize("tokenizer", ["char", "byte", "word", "bpe"])
def test_answers_follow_prompts_that_are_encoded_alone_and_decide_the_split(tokenizer):
    pairs = [(f"é{n}=x", f"{copy}y{n}") for n in range(60) for copy in "ab"]
    pairs[7] = ("é 3 = the longest = of them all =x", "ay")
    write("a.txt", "\n".join(map("".join, pairs)))
    write("a.csv", table([("q", "a"), *pairs]))
    settings = {"tokenizer": tokenizer, "vocab_size": 300, "valid": 0.2}
    dataset = load("a.txt", answer_after="=x", **settings)
    assert load("a.csv", answer_field="a", **settings).digest == dataset.digest
    encode, boundary = dataset.tokenizer.encode, dataset.tokenizer.boundary
    found, prompts, splits = [], [], [getattr(dataset, name) for name in SPLITS]
    for split in splits:
        spans = zip(split.boundaries, *split.answers.T, strict=False)
        own = [([*split.tokens[a + 1 : b]], [*split.tokens[b : c + 1]]) for a, b, c in spans]
        found += own
        prompts.append({tuple(prompt) for prompt, _ in own})
    assert sorted(found) == sorted(([*encode(p)], [*encode(a), boundary]) for p, a in pairs)
    assert all(prompts) and sum(map(len, prompts)) == 61
    assert sum(split.bytes for split in splits) == sum(len(a) + 1 for _, a in pairs)
    assert max(splits, key=lambda split: split.lengths.max()).longest == "line 8 of a.txt"


def test_sums_stay_a_list_with_a_note_until_the_answer_is_named(caplog):
    caplog.set_level("INFO", "jaxgpt")
    assert not jaxgpt.configure(write("a.txt", "12+34=46\n1+1=2")).data.has_answers
    assert "preset lines" in caplog.text and "--data.answer-after =" in caplog.text
    jaxgpt.configure("a.txt", {"data.answer_after": "="})
    assert "preset answers" in caplog.text


def test_a_file_to_score_has_its_own_format():
    data = Data(write("a.dat", table(ROWS)), format="csv", field="name")
    tokenizer = jaxgpt.load_dataset(data).tokenizer
    for name, content in {"b.txt": "lee", "b.dat": "id,name\n1,lee", "b.json": '["lee"]'}.items():
        split = load_split(data, tokenizer, write(name, content))
        assert tokenizer.decode(split.tokens) == "\nlee\n"


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"mode": "stream"}, "a=b\nb=a\n=a\n"),
        ({}, "\na=b\nb=a\n"),
        ({"answer_after": "="}, "\na=b\nb=a\n"),
    ],
)
def test_a_file_is_scored_without_the_characters_that_a_model_lacks(settings, kept, caplog):
    data = Data(write("a.txt", "a=b\n"), valid=0, test=0, **settings)
    tokenizer = jaxgpt.load_dataset(data).tokenizer
    split = load_split(data, tokenizer, write("b.txt", "a=b\nb=a\né=a\n"))
    assert tokenizer.decode(split.tokens) == kept
    assert "Left out: 1 of" in caplog.text and "'é'" in caplog.text
    with pytest.raises(jaxgpt.UserError, match="'é' is not in the model's vocabulary"):
        load_split(data, tokenizer, write("c.txt", "éé=éé"))
