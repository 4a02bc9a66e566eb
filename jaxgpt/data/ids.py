"""A stream of token ids in .npy files, which is how an array from Python is kept."""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

from jaxgpt.config import Data
from jaxgpt.data.corpus import SPLITS
from jaxgpt.data.dataset import Dataset, Split, data_hash, split_in_order
from jaxgpt.data.reading import check_size, label
from jaxgpt.data.sources import list_files
from jaxgpt.data.tokenizers import IdTokenizer, Tokenizer, fixed_tokenizer
from jaxgpt.errors import UserError

MAX_IDS = 2**24


def is_ids(path: object) -> bool:
    return isinstance(path, str) and path.lower().endswith(".npy")


def read_ids(source: str, tokenizer: Tokenizer | None) -> NDArray:
    path = list_files([source])[0]
    check_size(path.stat().st_size, label(path))
    try:
        ids = np.load(path, allow_pickle=False)
    except (OSError, ValueError, EOFError):
        raise UserError(f"{source} is not a .npy file of ids; check the file") from None
    if not isinstance(ids, np.ndarray) or ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise UserError(f"{label(path)} must be one row of whole numbers")
    limit = tokenizer.vocab_size if tokenizer else MAX_IDS
    if len(bad := np.flatnonzero((ids < 0) | (ids >= limit))):
        raise UserError(
            f"{label(path)} has the id {ids[bad[0]]} at index {bad[0]}; ids run from 0 to "
            f"{limit - 1}"
        )
    return ids.astype(np.int32)


def load_ids(data: Data, tokenizer: Tokenizer | None) -> Dataset:
    """Ids have no passages to hash, so shares are held out at the end."""
    if data.mode != "stream":
        raise UserError("ids are one stream of tokens; set data.mode to stream")
    tokenizer = tokenizer or fixed_tokenizer(data)
    parts = dict(zip(SPLITS, split_in_order(read_ids(data.paths[0], tokenizer), data), strict=True))
    parts |= {name: read_ids(path, tokenizer) for name, path in data.held_out_files.items()}
    if len(parts["train"]) < 2:
        raise UserError(f"the training part has {len(parts['train'])} ids and needs 2; give more")
    tokenizer = tokenizer or IdTokenizer(max(int(x.max(initial=0)) for x in parts.values()) + 1)
    content = "".join(hashlib.sha256(ids.astype("<i4").data).hexdigest() for ids in parts.values())
    train, valid, test = (Split(x.astype(tokenizer.dtype), None, math.nan) for x in parts.values())
    return Dataset(tokenizer, train, valid, test, data_hash(content, tokenizer))
