"""Structure is static and numbers are traced: to JAX, `Model` and `Optim` are pytrees."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import jax
from msgspec.structs import replace

from jaxgpt.config import Model, Optim

Section = TypeVar("Section", Model, Optim)


def numbers_of(section: Model | Optim) -> dict[str, Any]:
    """The settings that change no shape, by dotted key. A compiled program takes them as inputs."""
    if isinstance(section, Optim):
        values = {f"optim.{name}": getattr(section, name) for name in section.__struct_fields__}
        return {key: value for key, value in values.items() if not isinstance(value, bool | str)}
    options = {f"options.{k}": v for k, v in section.options if not isinstance(v, int | str)}
    return {"model.dropout": section.dropout, "model.init_std": section.init_std} | options


def with_numbers(section: Section, numbers: Mapping[str, Any]) -> Section:
    prefix = "optim." if isinstance(section, Optim) else "model."
    fields = {k.removeprefix(prefix): v for k, v in numbers.items() if k.startswith(prefix)}
    if isinstance(section, Model):
        fields["options"] = tuple((k, numbers.get(f"options.{k}", v)) for k, v in section.options)
    return replace(section, **fields)


def _flatten(section: Section) -> tuple[list[Any], tuple[Section, tuple[str, ...]]]:
    numbers = numbers_of(section)
    structure = with_numbers(section, dict.fromkeys(numbers, 1.0))
    return list(numbers.values()), (structure, tuple(numbers))


def _unflatten(static: tuple[Section, tuple[str, ...]], values: Iterable[object]) -> Section:
    structure, keys = static
    return with_numbers(structure, dict(zip(keys, values, strict=True)))


jax.tree_util.register_pytree_node(Model, _flatten, _unflatten)
jax.tree_util.register_pytree_node(Optim, _flatten, _unflatten)
