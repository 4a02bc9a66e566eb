"""A model as transformers keeps it: a folder, here or on the Hugging Face Hub."""

import contextlib
from pathlib import Path
from typing import Any

from jaxgpt.bars import Bar
from jaxgpt.config import override
from jaxgpt.data.pretrained import Conventions, PretrainedTokenizer
from jaxgpt.data.reading import read_text
from jaxgpt.data.subwords import END_OF_TEXT, SubwordTokenizer
from jaxgpt.errors import UserError, require
from jaxgpt.exchange.arrays import Tensors, write_tensors
from jaxgpt.exchange.model_types import ModelType
from jaxgpt.exchange.settings import read_config, type_for, write_config
from jaxgpt.exchange.vocabulary import export_tokenizer
from jaxgpt.exchange.weights import read_params, write_params
from jaxgpt.runs.run import Run
from jaxgpt.runs.store import store_run
from jaxgpt.sampling.text import end_tokens
from jaxgpt.storage.files import read_json, write_json, write_whole

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
WEIGHTS, SHARDS = "model.safetensors", "model-*-of-*.safetensors"
TOKENIZER, VOCAB, MERGES = "tokenizer.json", "vocab.json", "merges.txt"
TOKENIZER_CONFIG, CHAT_TEMPLATE = "tokenizer_config.json", "chat_template.jinja"


def fetch(source: str, names: list[str]) -> Path:
    """A folder that holds those of `names` that the model has."""
    if (folder := Path(source).expanduser()).is_dir():
        return folder
    hub = require("huggingface_hub", "models")
    try:
        return Path(hub.snapshot_download(source, allow_patterns=names, tqdm_class=Bar))
    except Exception as error:  # Those of the network have no common base.
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise UserError(
            f"{source} is not a folder, and the Hugging Face Hub did not give it ({reason}); "
            "check the name and the network"
        ) from None


def read(source: str, out: Path) -> Run:
    # The config comes first, so that a model of another kind is refused before its download.
    if not (theirs := read_object(fetch(source, [CONFIG]) / CONFIG)):
        raise UserError(f"{source} has no model's {CONFIG}; give what save_pretrained writes")
    kind, config = read_config(theirs)
    small = [TOKENIZER, VOCAB, MERGES, TOKENIZER_CONFIG, GENERATION_CONFIG, CHAT_TEMPLATE]
    folder = fetch(source, [WEIGHTS, SHARDS, *small])
    files = [*folder.glob(WEIGHTS)] or sorted(folder.glob(SHARDS))
    if not files:
        raise UserError(
            f"{source} has no {WEIGHTS}, and pickled weights are never read because they could "
            "run code; save the model as safetensors"
        )
    size = SubwordTokenizer(text := definition(folder, source, kind)).vocab_size
    if size > config.model.vocab_size:
        raise UserError(
            f"{source} has a tokenizer of {size} tokens and a model of "
            f"{config.model.vocab_size}; put the model's own tokenizer there"
        )
    tokenizer = PretrainedTokenizer(text, read_conventions(folder, theirs, kind, size))
    params = read_params(Tensors(*files), kind, config.model, size)
    config = override(config, {"model.vocab_size": size})
    return store_run(out, config, tokenizer, params, source=source)


def read_object(path: Path) -> dict[str, Any]:
    content = read_json(path) if path.is_file() else {}
    return content if isinstance(content, dict) else {}


def read_conventions(
    folder: Path, theirs: dict[str, Any], kind: ModelType, size: int
) -> Conventions:
    theirs, generation = kind.defaults | theirs, read_object(folder / GENERATION_CONFIG)

    def ids(key: str) -> list[int]:
        """Small models often keep GPT-2's, which are outside their vocabulary."""
        given = generation.get(key, theirs.get(key))
        given = given if isinstance(given, list) else [given]
        return [n for n in given if type(n) is int and 0 <= n < size]

    chat = read_object(folder / TOKENIZER_CONFIG).get("chat_template")
    if isinstance(chat, list):  # Several, each with a name.
        defaults = (one for one in chat if isinstance(one, dict) and one.get("name") == "default")
        chat = next(defaults, {}).get("template")
    if (folder / CHAT_TEMPLATE).is_file():
        chat = read_text(str(folder / CHAT_TEMPLATE), "utf-8")
    start, ends = next(iter(ids("bos_token_id")), None), tuple(ids("eos_token_id"))
    return Conventions(kind.name, start, ends, chat if isinstance(chat, str) else "")


def definition(folder: Path, source: str, kind: ModelType) -> str:
    if (folder / TOKENIZER).is_file():
        return read_text(str(folder / TOKENIZER), "utf-8-sig")
    library = require("tokenizers", "models")
    if kind.name == "gpt2":  # The two older files do not say how any other cuts text into words.
        with contextlib.suppress(Exception):  # The library raises nothing narrower.
            engine = library.ByteLevelBPETokenizer(str(folder / VOCAB), str(folder / MERGES))
            engine.add_special_tokens([end for end in END_OF_TEXT if end in engine.get_vocab()][:1])
            return engine.to_str()
    raise UserError(
        f"{source} has no {TOKENIZER}, nor GPT-2's whole {VOCAB} and {MERGES}; add its tokenizer"
    )


def write(run: Run, folder: Path) -> None:
    model, data, tokenizer = run.config.model, run.config.data, run.tokenizer
    known = tokenizer.conventions if isinstance(tokenizer, PretrainedTokenizer) else None
    kind = type_for(model, known.model_type if known else "")
    at_boundary = data.mode == "lines" and not (known and data.has_answers)
    engine = export_tokenizer(
        tokenizer, tokenizer.opening if at_boundary else list(tokenizer.prefix)
    )
    start = known.start if known else tokenizer.boundary or 0
    ends = end_tokens(tokenizer, run.config)
    end = ends if len(ends) > 1 else next(iter(ends), None)
    marks = {"bos_token": start, "eos_token": ends[0]} if ends else {}
    folder.mkdir()
    ids = {"bos_token_id": start, "eos_token_id": end, "pad_token_id": None}
    write_json(folder / CONFIG, write_config(model, kind) | ids)
    write_tensors(folder / WEIGHTS, write_params(run.params, kind, model), {"format": "pt"})
    write_whole(folder / TOKENIZER, engine.to_str())
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": model.context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **{mark: engine.id_to_token(token) for mark, token in marks.items() if token is not None},
        **({"chat_template": known.chat_template} if known and known.chat_template else {}),
    }
    write_json(folder / TOKENIZER_CONFIG, settings)
