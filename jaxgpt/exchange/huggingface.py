"""A GPT-2 as transformers keeps it: a folder, here or on the Hugging Face Hub."""

from pathlib import Path
from typing import Any

from tqdm import tqdm

from jaxgpt.config import override
from jaxgpt.data.subwords import END_OF_TEXT, SubwordTokenizer
from jaxgpt.data.tokenizers import Tokenizer, read_tokenizer
from jaxgpt.errors import UserError, require
from jaxgpt.exchange import gpt2
from jaxgpt.exchange.arrays import read_tensors, write_tensors
from jaxgpt.exchange.vocabulary import portable
from jaxgpt.runs.run import Run
from jaxgpt.runs.store import store_run
from jaxgpt.storage.files import read_json, write_json, write_whole

WEIGHTS, SHARDS = "model.safetensors", "model-*-of-*.safetensors"
TOKENIZER, VOCAB, MERGES = "tokenizer.json", "vocab.json", "merges.txt"


class Bar(tqdm):
    """Shown only on a terminal, and gone afterwards."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": None, "leave": False})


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
    described = fetch(source, ["config.json"]) / "config.json"
    if not described.is_file() or not isinstance(theirs := read_json(described), dict):
        raise UserError(f"{source} has no model's config.json; give what save_pretrained writes")
    config = gpt2.read_config(theirs)
    folder = fetch(source, [WEIGHTS, SHARDS, TOKENIZER, VOCAB, MERGES])
    files = [*folder.glob(WEIGHTS)] or sorted(folder.glob(SHARDS))
    if not files:
        raise UserError(
            f"{source} has no {WEIGHTS}, and pickled weights are never read because they could "
            "run code; save the model as safetensors"
        )
    tokenizer = folder_tokenizer(folder, source)
    boundary = gpt2.read_boundary(theirs, tokenizer.vocab_size)
    if isinstance(tokenizer, SubwordTokenizer) and boundary not in (None, tokenizer.boundary):
        tokenizer = SubwordTokenizer(tokenizer.definition, boundary)
    if tokenizer.vocab_size > config.model.vocab_size:
        raise UserError(
            f"{source} has a tokenizer of {tokenizer.vocab_size} tokens and a model of "
            f"{config.model.vocab_size}; put the model's own tokenizer there"
        )
    arrays = {name: array for file in files for name, array in read_tensors(file)[0].items()}
    params = gpt2.read_params(arrays, config.model, tokenizer.vocab_size)
    del arrays
    config = override(config, {"model.vocab_size": tokenizer.vocab_size})
    return store_run(out, config, tokenizer, params, source=source)


def folder_tokenizer(folder: Path, source: str) -> Tokenizer:
    if (folder / TOKENIZER).is_file():
        return read_tokenizer(folder / TOKENIZER)
    library = require("tokenizers", "models")
    try:
        engine = library.ByteLevelBPETokenizer(str(folder / VOCAB), str(folder / MERGES))
    except Exception:  # The library raises nothing narrower.
        raise UserError(
            f"{source} has no {TOKENIZER}, nor a whole {VOCAB} and {MERGES}; add its tokenizer"
        ) from None
    engine.add_special_tokens([name for name in END_OF_TEXT if name in engine.get_vocab()][:1])
    return SubwordTokenizer(engine.to_str())


def write(run: Run, folder: Path) -> None:
    model, boundary, lines = (
        run.config.model,
        run.tokenizer.boundary,
        run.config.data.mode == "lines",
    )
    config = gpt2.write_config(model)
    engine = portable(run.tokenizer, lines)
    # In running text a newline ends nothing, though an empty prompt starts from one.
    end = boundary if lines or isinstance(run.tokenizer, SubwordTokenizer) else None
    marks = () if end is None else ("bos_token", "eos_token")
    folder.mkdir()
    write_json(
        folder / "config.json", config | {"bos_token_id": boundary or 0, "eos_token_id": end}
    )
    write_tensors(folder / WEIGHTS, gpt2.write_params(run.params, model), {"format": "pt"})
    write_whole(folder / TOKENIZER, engine.to_str())
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": model.context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **{mark: engine.id_to_token(end) for mark in marks},
    }
    write_json(folder / "tokenizer_config.json", settings)
