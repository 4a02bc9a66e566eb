"""Tables of interchangeable parts. Built-in parts and a plugin's are called in the same way."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

from jaxgpt.config import Model, Option
from jaxgpt.errors import UserError, unknown

TABLES: dict[str, "Registry"] = {}
"""By the config key that names their parts."""


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    apply: Callable[..., Any]
    specs: Callable[..., Any] | None = None
    """For a part with parameters of its own."""
    options: Mapping[str, Option] = dataclasses.field(default_factory=dict)
    """The settings that it declares, with their defaults."""
    over_passes: Literal["mean", "max"] | None = None
    """For a metric of the activations, which exist for one pass of a step at a time."""
    pin: Callable[[Model], "Pinned"] | None = None
    """For a plugin: checks it against a model, and names it by what it computes just now."""


class Pinned(str):
    """A name such as `snake@3f2a`, which carries its part.

    JAX caches programs by their static arguments, and a plain name would hide a change of code.
    """

    part: Part

    @classmethod
    def of(cls, name: str, part: Part) -> Self:
        pinned = cls(name)
        pinned.part = part
        return pinned


@functools.lru_cache(maxsize=256)
def parameter_names(function: Callable[..., Any]) -> frozenset[str]:
    parameters = inspect.signature(function).parameters.values()
    return frozenset("**" if p.kind is p.VAR_KEYWORD else p.name for p in parameters)


class Registry(dict[str, Part]):
    """The parts that one config key can name."""

    def __init__(self, key: str, **built_in: Part | Callable[..., Any]) -> None:
        super().__init__({n: p if isinstance(p, Part) else Part(p) for n, p in built_in.items()})
        self.key, self.built_in = key, frozenset(built_in)
        TABLES[key] = self

    def __getitem__(self, name: str) -> Part:
        return name.part if isinstance(name, Pinned) else super().__getitem__(name)

    def __missing__(self, name: str) -> Part:
        raise unknown(self.key, name, self, " (if a plugin defines it, pass --plugin FILE)")

    def register(self, name: str, part: Part) -> None:
        if name in self.built_in:
            raise UserError(f"{self.key} {name!r} is built in; give yours another name")
        self[name] = part

    def takes(self, name: str, keyword: str) -> bool:
        return keyword in parameter_names(self[name].apply)

    def apply(self, name: str, model: Model, /, *args: object, **offered: object) -> Any:
        """Call a part. It gets those of its options, and of `offered`, that it has names for."""
        return call(self[name].apply, self[name], model, args, offered)

    def specs(self, name: str, model: Model) -> dict[str, Any]:
        part = self[name]
        return call(part.specs, part, model, (model,), {}) if part.specs else {}


def call(
    function: Callable[..., Any], part: Part, model: Model, args: tuple, offered: dict[str, object]
) -> Any:
    names, given = parameter_names(function), dict(model.options)
    options = {name: given.get(name, default) for name, default in part.options.items()}
    keywords = {name: value for name, value in offered.items() if name in names}
    keywords |= {name: value for name, value in options.items() if name in names or "**" in names}
    return function(*args, **keywords)
