"""A flag for each config key, made from the schema."""

import argparse
import functools
from collections.abc import Iterable
from typing import Any, NoReturn

import msgspec

from jaxgpt.config import KEYS
from jaxgpt.errors import UserError, unknown


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see {self.prog} --help")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, rest = super().parse_known_args(args, namespace)
        if rest and rest[0].startswith("--"):
            raise unknown("option", rest[0].partition("=")[0], self._option_string_actions)
        return parsed, rest


def parse_value(key: str, text: str) -> Any:
    """Text that does not fit the key's type is left for the config's own check to explain."""
    try:
        return msgspec.convert(text, KEYS[key], strict=False)
    except msgspec.ValidationError:
        try:
            return msgspec.convert(text, int | float, strict=False)
        except msgspec.ValidationError:
            return text


def add_settings(parser: argparse.ArgumentParser, keys: Iterable[str], short: bool = False) -> None:
    """`--optim.weight-decay` for each key, or just `--weight-decay` if `short`."""
    groups = functools.cache(parser.add_argument_group)
    for key in keys:
        section, _, name = key.rpartition(".")
        schema = msgspec.json.schema(KEYS[key])
        flag = f"--{name if short else key}"
        switch = schema.get("type") == "boolean"
        kinds = {"boolean": "true|false", "integer": "N", "number": "X", "string": "TEXT"}
        action = (groups(section) if section and not short else parser).add_argument(
            *dict.fromkeys([flag.replace("_", "-"), flag]),
            dest=key,
            type=functools.partial(parse_value, key),
            default=argparse.SUPPRESS,
            metavar="|".join(schema.get("enum", [])) or kinds.get(schema.get("type", ""), "N"),
            help=schema["description"],
            **({"nargs": "?", "const": True} if switch else {}),  # type: ignore[arg-type]
        )
        del action.option_strings[1:]  # The key's own spelling works too, but is not listed.


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    return {key: value for key, value in vars(args).items() if key in KEYS}
