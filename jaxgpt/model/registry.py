"""Tables of interchangeable parts, which plugins extend."""

from typing import TypeVar

import jax

from jaxgpt.errors import UserError, unknown

Part = TypeVar("Part")


class Registry(dict[str, Part]):
    """The parts that one config key can name."""

    def __init__(self, key: str, **built_in: Part) -> None:
        super().__init__(built_in)
        self.key = key
        self.built_in = frozenset(built_in)

    def __missing__(self, name: str) -> Part:
        raise unknown(self.key, name, self, " (if a plugin defines it, pass --plugin FILE)")

    def register(self, name: str, part: Part) -> None:
        if name in self.built_in:
            raise UserError(f"{self.key} {name!r} is built in; give yours another name")
        if name in self:
            # Programs are cached by config, which holds only the name.
            jax.clear_caches()
        self[name] = part
