"""The one exception for mistakes that a user can put right."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class UserError(ValueError):
    """Bad input. The message is one line that names the cause and the remedy."""


def unknown(kind: str, name: str, known: Iterable[str], remedy: str = "") -> UserError:
    """The error for a name that is not one of `known`, with the likeliest meaning."""
    known = sorted(known)
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"
    return UserError(f"unknown {kind} {name!r}; {hint}{remedy}")


def require(module: str, extra: str) -> ModuleType:
    """Import a library that only an extra installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f'{error.name} is not installed; in the jaxgpt checkout run: pip install ".[{extra}]"'
        ) from None
