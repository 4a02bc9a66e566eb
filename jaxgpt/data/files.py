"""From the files that a config names to a dataset: read, split, fit a tokenizer, encode."""

import itertools
import logging
from collections.abc import Sequence, Sized

import numpy as np
from msgspec.structs import replace

from jaxgpt.config import Data
from jaxgpt.data.corpus import SPLITS, is_corpus, open_corpus
from jaxgpt.data.dataset import (
    Dataset,
    Item,
    Split,
    data_hash,
    fingerprints,
    needs_mark,
    split_documents,
    split_stream,
    tokenize,
    tokenize_examples,
)
from jaxgpt.data.ids import is_ids, load_ids, read_ids
from jaxgpt.data.reading import END, tidy
from jaxgpt.data.sources import Example, Reader
from jaxgpt.data.tokenizers import CharTokenizer, Tokenizer, fit_tokenizer, fixed_tokenizer
from jaxgpt.errors import UserError

log = logging.getLogger("jaxgpt")

# The share of examples that may be unanswerable, as by chance in a large list.
MAX_CLASHES = 0.01


def reader_of(data: Data, tokenizer: Tokenizer | None, other: str | None = None) -> Reader:
    return Reader.of(data, other)._replace(tidy=tokenizer.tidy if tokenizer else tidy)


def empty_error(reader: Reader) -> UserError:
    return UserError(f"{reader.name} is empty; give a file with some text in it")


def read_content(
    data: Data, tokenizer: Tokenizer | None = None, any_lines: bool = True, other: str | None = None
) -> str | list[str]:
    """The stream, or the documents of a list: of the data, or of an `other` source like it."""
    reader = reader_of(data, tokenizer, other)
    content = "".join(reader.blocks()) if data.mode == "stream" else reader.items(any_lines)
    if not content or (isinstance(content, str) and not content.strip(f"\ufeff \t\r\n{END}")):
        raise empty_error(reader)
    return content


def read_examples(data: Data, tokenizer: Tokenizer | None, other: str | None) -> list[Example]:
    if data.mode != "lines":
        raise UserError("examples with answers are a list; set data.mode to lines")
    reader = reader_of(data, tokenizer, other)
    if not (examples := reader.examples()):
        raise empty_error(reader)
    return examples


def load_split(data: Data, tokenizer: Tokenizer, source: str) -> Split:
    """What to score a model of `data` on: all of `source`, or a corpus's validation split."""
    if is_corpus(source):
        return load_corpus(replace(data, path=source, mode="stream", task=""), tokenizer).valid
    if is_ids(source):
        return Split(read_ids(source, tokenizer), None, np.nan)
    if data.task:
        raise UserError("this run's examples come from data.task; score a split, not a file")
    if data.has_answers:
        examples = read_examples(data, tokenizer, source)
        texts = [example.prompt + example.answer for example in examples]
        return tokenize_examples(readable(examples, texts, tokenizer, "examples"), tokenizer, data)
    content = read_content(data, tokenizer, other=source)
    if isinstance(content, list):
        return tokenize(readable(content, content, tokenizer, "items"), tokenizer)
    if unknown := unknown_characters([content], tokenizer):
        rest = content.translate(dict.fromkeys(map(ord, unknown)))
        content = rest if may_leave_out(content, rest, unknown, "characters") else content
    return tokenize(content, tokenizer)


def unknown_characters(texts: Sequence[str], tokenizer: Tokenizer) -> set[str]:
    if not isinstance(tokenizer, CharTokenizer):
        return set()
    return set().union(*texts) - {END, *tokenizer.pieces}


def readable(
    items: list[Item], texts: Sequence[str], tokenizer: Tokenizer, noun: str
) -> list[Item]:
    """Without the items whose text has a character that the model lacks."""
    unknown = unknown_characters(texts, tokenizer)
    rest = list(itertools.compress(items, map(unknown.isdisjoint, texts)))
    return rest if unknown and may_leave_out(items, rest, unknown, noun) else items


def may_leave_out(whole: Sized, rest: Sized, unknown: set[str], noun: str) -> bool:
    """A score of under half of a file is not that file's, so the tokenizer refuses it."""
    if 2 * len(rest) < len(whole):
        return False
    log.warning(
        "Left out: %d of the %d %s, since the model's vocabulary lacks %.60r.",
        *(len(whole) - len(rest), len(whole), noun, "".join(sorted(unknown))),
    )
    return True


def load_corpus(data: Data, tokenizer: Tokenizer | None) -> Dataset:
    if data.has_answers:
        raise UserError(f"{data.name} is one stream of tokens, with no answers; name its sources")
    tokenizer, stored = open_corpus(data, tokenizer)
    train, valid, test = (Split(part.tokens, None, part.bytes) for part in stored)
    if not train.targets:
        raise UserError(f"{data.name} has under 2 tokens to train on; make it from more text")
    content = "".join(part.sha256 for part in stored)
    return Dataset(tokenizer, train, valid, test, data_hash(content, tokenizer))


def note_overlap(name: str, held_out: Sequence[str], training: Sequence[str]) -> None:
    known = set(training)
    if count := sum(text in known for text in held_out):
        log.warning(
            "%d of the %d items in data.%s are also trained on, which flatters its scores.",
            *(count, len(held_out), name),
        )


def check_prompt_ends(examples: Sequence[Example]) -> None:
    """If a prompt and the start of its answer spell another prompt, no model gets both right."""
    by_prompt = {example.prompt: example for example in examples}
    ends = {prompt[-1] for prompt in by_prompt}
    clashes = [
        (other, one)
        for one in examples
        if not ends.isdisjoint(one.answer)
        for length, letter in enumerate(one.answer, 1)
        if letter in ends and (other := by_prompt.get(one.prompt + one.answer[:length]))
        if other.answer != one.answer[length:]
    ]
    if not clashes:
        return
    other, one = clashes[0]
    message = (
        f"the prompt {other.prompt!r:.40} in {other.place} reads like {one.prompt!r:.40} in "
        f"{one.place} with the start of its answer, so no model can get both right (such pairs: "
        f"{len(clashes):,}); end every prompt with a mark, such as ="
    )
    if len(clashes) > MAX_CLASHES * len(examples):
        raise UserError(message)
    log.warning("%s.", message[0].upper() + message[1:])


def load_text(data: Data, tokenizer: Tokenizer | None, any_lines: bool) -> Dataset:
    content = read_content(data, tokenizer, any_lines)
    parts: list[str | list[str]]
    if isinstance(content, str):
        texts, parts, known = [content], [*split_stream(content, data)], None
    else:
        texts, parts = ["\n".join(content)], [*split_documents(content, content, data)]
        known = np.sort(fingerprints(parts[0]))
    for name, source in data.held_out_files.items():
        parts[SPLITS.index(name)] = part = read_content(data, tokenizer, any_lines, source)
        texts.append(part if isinstance(part, str) else "\n".join(part))
        if known is not None:
            note_overlap(name, part, parts[0])
    if isinstance(content, list):
        covered = "\n".join(texts)
    elif data.tokenizer == "word":
        # Text without spaces is cut within what the word tokenizer takes for one word.
        covered = " ".join(map(str, parts))
    else:
        covered = "".join(texts)
    training = parts[0].split(END) if isinstance(parts[0], str) else parts[0]
    tokenizer = tokenizer or fit_tokenizer(data, covered, training)
    train, valid, test = (tokenize(part, tokenizer) for part in parts)
    digest = data_hash((2 * END).join([*texts, *data.held_out_files]), tokenizer)
    return Dataset(tokenizer, train, valid, test, digest, known)


def load_examples(data: Data, tokenizer: Tokenizer | None) -> Dataset:
    examples = read_examples(data, tokenizer, None)
    parts = split_documents(examples, [example.prompt for example in examples], data)
    sources = [examples]
    for name, source in data.held_out_files.items():
        parts[SPLITS.index(name)] = part = read_examples(data, tokenizer, source)
        sources.append(part)
        note_overlap(name, *([example.prompt for example in own] for own in (part, parts[0])))
    # Where examples have line breaks, the boundary must be a token of its own.
    end = END if any("\n" in one.prompt + one.answer for own in sources for one in own) else "\n"
    texts = [end.join(text for example in own for text in example[:2]) for own in sources]
    training = (text for example in parts[0] for text in example[:2])
    tokenizer = tokenizer or fit_tokenizer(data, "\n".join(texts), training)
    if data.tokenizer in ("char", "byte"):  # Longer tokens may show where a prompt ends.
        every = (example for own in sources for example in own)
        check_prompt_ends([one for one in every if not needs_mark(one.prompt, tokenizer, data)])
    train, valid, test = (tokenize_examples(part, tokenizer, data) for part in parts)
    digest = data_hash((2 * END).join([*texts, *data.held_out_files, "answers"]), tokenizer)
    known = np.sort(fingerprints([example.prompt + example.answer for example in parts[0]]))
    return Dataset(tokenizer, train, valid, test, digest, known)


def read_dataset(
    data: Data, tokenizer: Tokenizer | None = None, *, any_lines: bool = False
) -> Dataset:
    """Read, split and tokenize. Without a `tokenizer`, the one that `data` names is made.

    `any_lines` lifts the limit on the length of a list's lines, which format 1 did not have.
    """
    if is_corpus(data.path):
        return load_corpus(data, tokenizer)
    if is_ids(data.path):
        return load_ids(data, tokenizer)
    if data.tokenizer != "byte":  # Whether bytes need a token between documents shows later.
        tokenizer = tokenizer or fixed_tokenizer(data)
    if data.has_answers:
        dataset = load_examples(data, tokenizer)
    else:
        dataset = load_text(data, tokenizer, any_lines)
    if not dataset.train.targets:
        count = len(dataset.train.tokens) - (data.mode == "lines")
        raise UserError(
            f"the training part of {data.name} has {count} tokens and needs 2; give more text, "
            "or hold none out: --data.valid 0 --data.test 0"
        )
    return dataset
