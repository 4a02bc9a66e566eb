"""Interchangeable parts: their tables, their options, and which of their settings are traced."""

from jaxgpt.parts.numbers import numbers_of, with_numbers
from jaxgpt.parts.registry import TABLES, Part, Pinned, Registry
from jaxgpt.parts.resolve import (
    declared_options,
    model_parts,
    parts_in_use,
    pinned,
    resolved,
    with_options,
)

__all__ = [
    "TABLES",
    "Part",
    "Pinned",
    "Registry",
    "declared_options",
    "model_parts",
    "numbers_of",
    "parts_in_use",
    "pinned",
    "resolved",
    "with_numbers",
    "with_options",
]
