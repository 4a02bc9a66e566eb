"""A flag for each config key, made from the schema."""

import argparse
import contextlib
import difflib
import functools
from collections.abc import Iterable
from typing import Any, NoReturn

import msgspec

from jaxgpt.config import KEYS, OPTIONS
from jaxgpt.errors import UserError


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see {self.prog} --help")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self.get_default("takes_options"):  # Their names are known only to the plugins.
            flags = {arg.partition("=")[0] for arg in args if arg.startswith(f"--{OPTIONS}")}
            add_settings(self, filter(KEYS.__contains__, {f[2:].replace("-", "_") for f in flags}))
        parsed, rest = super().parse_known_args(args, namespace)
        if rest and rest[0].startswith("--"):
            flag = rest[0].partition("=")[0]
            listed = [name for action in self._actions for name in action.option_strings]
            in_section = [name for name in listed if name.endswith("." + flag[2:])]
            if likely := in_section or difflib.get_close_matches(flag, listed, n=1, cutoff=0.75):
                raise UserError(f"unknown option {flag}; did you mean {' or '.join(likely)}?")
            self.error(f"unknown option {flag}")
        return parsed, rest


def parse_value(key: str, text: str) -> object:
    """Text that does not fit the key's type is left for the config's own check to explain."""
    if key.startswith(OPTIONS) and text in ("true", "false"):
        return text == "true"
    if not key.startswith((OPTIONS, "data.valid", "data.test")):  # A share, or else a path.
        with contextlib.suppress(msgspec.ValidationError, UnicodeError):
            return msgspec.convert(text, KEYS[key], strict=False)
    for number in (int, float):  # Unlike msgspec, these read .5 and 10_000.
        with contextlib.suppress(ValueError):
            return number(text)
    return text


def add_settings(parser: argparse.ArgumentParser, keys: Iterable[str], short: bool = False) -> None:
    """`--optim.weight-decay` for each key, or just `--weight-decay` if `short`."""
    groups = functools.cache(parser.add_argument_group)
    for key in keys:
        section, _, name = key.rpartition(".")
        schema = msgspec.json.schema(KEYS[key])
        flag = f"--{name if short else key}"
        switch = schema.get("type") == "boolean"
        kinds = {
            "boolean": "true|false",
            "integer": "N",
            "number": "X",
            "string": "TEXT",
            "array": "A,B",
            "data.path": "FILE",
            "data.valid": "X|FILE",
            "data.test": "X|FILE",
        }
        action = (groups(section) if section and not short else parser).add_argument(
            *dict.fromkeys([flag.replace("_", "-"), flag]),
            dest=key,
            type=functools.partial(parse_value, key),
            default=argparse.SUPPRESS,
            metavar="|".join(schema.get("enum", [])) or kinds.get(schema.get("type", key), "N"),
            help=schema.get("description"),
            **({"nargs": "?", "const": True} if switch else {}),  # type: ignore[arg-type]
        )
        # The key's own spelling works too, but is not listed.
        action.option_strings = action.option_strings[:1]


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", help="a run directory")
    parser.add_argument("--step", type=int, metavar="N", help="weights kept by train.keep_every")


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    return {key: value for key, value in vars(args).items() if key in KEYS}
