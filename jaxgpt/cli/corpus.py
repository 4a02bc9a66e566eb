"""The command `prepare`."""

from argparse import SUPPRESS, ArgumentParser, Namespace

import jaxgpt
from jaxgpt.cli.flags import add_settings, given_settings
from jaxgpt.cli.output import Output, listing

SETTINGS = (
    "tokenizer",
    "vocab_size",
    "valid",
    "test",
    "split",
    "encoding",
    "format",
    "field",
    "separator",
)


def prepare_flags(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s SOURCE... --out DIR [options]"
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="a folder, or a file or URL of text, CSV or JSON (any may be .gz) or Parquet",
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder to make")
    parser.add_argument(
        "--field",
        default=SUPPRESS,
        metavar="NAME",
        help="short for --data.field",
    )
    parser.add_argument(
        "--held-out",
        type=int,
        default=SUPPRESS,
        metavar="N",
        help="most characters in each held-out split; else 2,000,000",
    )
    add_settings(parser, [f"data.{name}" for name in SETTINGS])
    parser.epilog = "The tokenizer is bpe unless another is named; word is not available."


def prepare(args: Namespace) -> Output:
    """Tokenize a large corpus once, into a folder to train on"""
    options = {key.removeprefix("data."): value for key, value in given_settings(args).items()}
    options |= {key: value for key, value in vars(args).items() if key in ("field", "held_out")}
    made = jaxgpt.prepare(args.sources, args.out, **options)
    rows = {
        "corpus": made.path,
        "documents": f"{made.documents:,}",
        "vocabulary": f"{made.vocab_size:,}",
        **{f"{name} tokens": f"{count:,}" for name, count in made.splits.items()},
    }
    return Output(made._asdict() | {"path": str(made.path)}, listing(rows))


COMMANDS = {"prepare": (prepare_flags, prepare)}
