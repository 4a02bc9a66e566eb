"""The one exception for mistakes that a user can put right."""

import contextlib
import difflib
import importlib
from collections.abc import Iterable, Iterator
from types import ModuleType

LESS_MEMORY = (
    "raise train.accumulate, set train.remat, or lower train.batch, model.width, model.layers or "
    "model.context"
)


class UserError(ValueError):
    """Bad input. The message is one line that names the cause and the remedy."""


def unknown(kind: str, name: str, known: Iterable[str], remedy: str = "") -> UserError:
    """The error for a name that is not one of `known`, with the likeliest meaning."""
    known = sorted(known)
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"
    return UserError(f"unknown {kind} {name!r}; {hint}{remedy}")


@contextlib.contextmanager
def exhaustion_explained() -> Iterator[None]:
    """XLA reports that memory ran out under more than one type."""
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        signs = ("RESOURCE_EXHAUSTED", "Out of memory", "Cannot allocate memory")
        if not isinstance(error, MemoryError) and not any(sign in str(error) for sign in signs):
            raise
        raise UserError(f"memory ran out; free some, or {LESS_MEMORY}") from None


def require(module: str, extra: str) -> ModuleType:
    """Import a library that only an extra installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f'{error.name} is not installed; in the jaxgpt checkout run: pip install ".[{extra}]"'
        ) from None
