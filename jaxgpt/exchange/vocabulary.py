"""Each of our tokenizers as an object of the `tokenizers` library that gives the same ids."""

from typing import Any

from jaxgpt.data.subwords import SubwordTokenizer
from jaxgpt.data.tokenizers import ByteTokenizer, PieceTokenizer, Tokenizer
from jaxgpt.errors import UserError, require

# What one piece is, in Oniguruma's syntax.
PIECES = {"char": r"[\s\S]", "word": r"\n|[\p{L}\p{N}']+|[^\s\x{180e}]"}


def export_tokenizer(tokenizer: Tokenizer, opening: list[int]) -> Any:
    """It puts the ids `opening`, and no others, before each text."""
    library = require("tokenizers", "models")
    if isinstance(tokenizer, SubwordTokenizer):
        engine = library.Tokenizer.from_str(tokenizer.definition)
    elif isinstance(tokenizer, PieceTokenizer):
        engine = of_pieces(library, tokenizer)
    elif isinstance(tokenizer, ByteTokenizer):
        engine = of_bytes(library)
    else:
        raise UserError("this run has token ids but no vocabulary; use --format safetensors")
    engine.post_processor = None
    if opening:
        start = {"id": "start", "ids": opening, "tokens": list(map(engine.id_to_token, opening))}
        engine.post_processor = library.processors.TemplateProcessing(
            single="start $A", special_tokens=[start]
        )
    return engine


def of_pieces(library: Any, tokenizer: PieceTokenizer) -> Any:
    # With no token for it, an unknown piece is an error there as it is here.
    engine = library.Tokenizer(library.models.WordLevel(tokenizer.ids))
    piece, decoders = library.Regex(PIECES[tokenizer.kind]), library.decoders
    engine.pre_tokenizer = library.pre_tokenizers.Split(piece, "removed", invert=True)
    engine.decoder = decoders.Fuse()
    if tokenizer.kind == "word":
        spaced = decoders.Replace(library.Regex(r"\A(?=[^\n.,!?;:])"), " ")
        line_starts = decoders.Replace(library.Regex("^ "), "")
        engine.decoder = decoders.Sequence([spaced, decoders.Fuse(), line_starts])
    return engine


def of_bytes(library: Any) -> Any:
    # The library spells a visible byte as itself, and the others in order from U+0100.
    alphabet = library.pre_tokenizers.ByteLevel.alphabet()
    spare = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    ids = {chr(byte) if chr(byte) in alphabet else next(spare): byte for byte in range(256)}
    engine = library.Tokenizer(library.models.BPE(ids, []))
    engine.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
    engine.decoder = library.decoders.ByteLevel()
    return engine
