import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

import jaxgpt
from jaxgpt.config import Data
from jaxgpt.data import reading, subwords
from jaxgpt.data.dataset import tokenize
from jaxgpt.data.load import load_dataset
from jaxgpt.data.reading import END, passages, tidy
from jaxgpt.data.subwords import BpeTokenizer, SubwordTokenizer
from jaxgpt.data.tokenizers import fixed_tokenizer, restore_tokenizer
from jaxgpt.errors import UserError

PROSE = "a cat sat on the mat, and <the> dog/s sat on a log.\n\nthe café is shut!\n" * 40
BPE = BpeTokenizer.fit([PROSE], 300)


def spaced(kind):
    """A tokenizer that marks the start of a text with a space, and strips it when decoding."""
    if kind == "unigram":
        engine = tokenizers.Tokenizer(models.Unigram())
        engine.pre_tokenizer, engine.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        trainer = trainers.UnigramTrainer(vocab_size=60, special_tokens=["</s>"])
    else:
        engine = tokenizers.Tokenizer(models.BPE())
        engine.pre_tokenizer = pre_tokenizers.Split("▁", "merged_with_next")
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        engine.normalizer = normalizers.Sequence(steps)
        steps = [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        engine.decoder = decoders.Sequence(steps)
        trainer = trainers.BpeTrainer(vocab_size=60, special_tokens=["</s>"])
    engine.train_from_iterator([PROSE], trainer)
    return engine


@pytest.fixture(params=["unigram", "prepending"])
def engine(request):
    return spaced(request.param)


@given(st.text())
def test_bpe_round_trips_any_text(text):
    ids = BPE.encode(text)
    assert BPE.decode(ids) == text
    assert sum(map(BPE.count_bytes, ids.tolist())) == len(text.encode())


@given(st.lists(st.text("ae \r\n\u0301\u1100\u1161\u11a8.中", max_size=3), max_size=40))
def test_passages_keep_the_text_however_it_arrives(blocks):
    blocks = [block + "x" for block in blocks]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "PASSAGE", 5)
        parts, whole = list(passages(blocks)), "".join(blocks)
        assert parts == list(passages([whole]))
    assert "".join(parts) == whole
    assert "".join(map(tidy, parts)) == tidy(whole)
    assert all(0 < len(part) <= 10 for part in parts)


def test_cutting_a_long_text_changes_no_token(engine, monkeypatch):
    monkeypatch.setattr(reading, "PASSAGE", 20)
    for tokenizer, plain in ((SubwordTokenizer(engine.to_str()), engine), (BPE, BPE.engine)):
        ids = plain.encode(PROSE).ids
        assert tokenizer.encode(PROSE).tolist() == ids
        stream = np.concatenate(list(tokenizer.encode_stream([PROSE + END, PROSE])))
        assert stream.tolist() == [*ids, tokenizer.boundary, *ids]


def test_a_continuation_keeps_its_leading_space(engine):
    tokenizer = SubwordTokenizer(engine.to_str())
    ids, head = tokenizer.encode("the cat sat"), tokenizer.encode("the")
    assert tokenizer.decode(ids) == "the cat sat"
    assert tokenizer.decode(ids[len(head) :], "the") == " cat sat"


def test_special_token_text_stays_text(engine):
    unmarked = json.loads(BPE.definition)
    unmarked["added_tokens"][0]["special"] = False
    for tokenizer, text in [
        (BPE, "a<|endoftext|>b"),
        (SubwordTokenizer(json.dumps(unmarked)), "a<|endoftext|>b"),
        (SubwordTokenizer(engine.to_str()), "a</s>a"),
    ]:
        ids = tokenizer.encode(text).tolist()
        assert tokenizer.boundary is not None and tokenizer.boundary not in ids
        assert tokenizer.decode(ids) == text


def test_encoding_adds_and_cuts_nothing(engine):
    ids = engine.encode("the cat sat on the mat").ids
    engine.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 0)])
    engine.enable_truncation(3)
    engine.enable_padding(length=50)
    assert SubwordTokenizer(engine.to_str()).encode("the cat sat on the mat").tolist() == ids


def test_bytes_count_the_predicted_text():
    assert tokenize("中a", BPE).bytes == 3  # The first token is a third of a character.
    listed = tokenize(["the café", "a cat"], BPE)
    assert listed.bytes == 9 + 5 + 2
    first, second, third = listed.boundaries
    assert (first, third) == (0, len(listed.tokens) - 1)
    assert BPE.decode(listed.tokens[1:second]) == "the café"


@pytest.mark.parametrize("mode", ["stream", "lines"])
def test_bpe_learns_from_the_training_part_alone(mode):
    words = [f"{'zq' * 3} {n}" if n > 180 else f"the cat {n}" for n in range(200)]
    Path("a.txt").write_text("\n".join(words))
    dataset = load_dataset(Data("a.txt", mode, "bpe", 400, valid=0.25, test=0))
    tokenizer = dataset.tokenizer
    training = tokenizer.decode(dataset.train.tokens).split("<|endoftext|>")
    assert tokenizer.definition == BpeTokenizer.fit(training, 400).definition
    assert tokenizer.definition != BpeTokenizer.fit(words, 400).definition
    assert 257 < tokenizer.vocab_size <= 400


def test_bpe_learns_from_less_when_few_words_repeat(monkeypatch):
    monkeypatch.setattr(subwords, "DISTINCT_BYTES", 6)
    thinned = BpeTokenizer.fit(["ab ab", "cd cd", "ef ef", "gh gh"], 300)
    assert [len(thinned.encode(word)) for word in ("ab", "cd", "ef", "gh")] == [1, 2, 1, 2]
    assert len(BpeTokenizer.fit(["ab ab", "cd cd"] * 9, 300).encode("cd")) == 1


def test_only_imported_tokenizers_get_the_text_as_it_is():
    text = "cafe\u0301\r\n" * 9
    Path("a.txt").write_bytes(text.encode())
    Path("tokenizer.json").write_text(BPE.definition, encoding="utf-8")
    for name, expected in (("tokenizer.json", text), ("bpe", "café\n" * 9)):
        dataset = load_dataset(Data("a.txt", "stream", name, valid=0, test=0))
        restored = restore_tokenizer(json.loads(json.dumps(dataset.tokenizer.describe())))
        assert restored.decode(dataset.train.tokens) == restored.tidy(text) == expected


def test_a_tokenizer_may_be_a_link_to_a_file_with_no_suffix():
    Path("blob").write_text(BPE.definition, encoding="utf-8")
    Path("tokenizer.json").symlink_to("blob")
    config = jaxgpt.configure(None, {"data.tokenizer": "tokenizer.json"})
    assert fixed_tokenizer(config.data).definition == BPE.definition


@pytest.mark.parametrize("content", ["{", "[]", "7", '{"model": 1}', '{"kind": "other"}'])
def test_a_bad_tokenizer_file_is_named(content):
    Path("bad.json").write_text(content)
    with pytest.raises(UserError, match=r"bad\.json"):
        load_dataset(Data(tokenizer="bad.json"))


def test_a_list_trains_and_samples_with_bpe(cli):
    flags = ["--data.tokenizer", "bpe", "--data.vocab-size", 300, "--train.steps", 30]
    trained = cli("train", *flags, "--out", "run", "--json").json
    again = cli("sample", "run", "--json").json["samples"]
    assert [sample["text"] for sample in again] == trained["samples"]
    assert not any("endoftext" in text for text in trained["samples"])
    assert any(sample["tokens"][-1] == BPE.boundary for sample in again)
