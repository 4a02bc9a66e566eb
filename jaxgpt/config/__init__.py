"""Typed, frozen, checked settings. Nothing here imports JAX."""

from jaxgpt.config.layers import (
    KEYS,
    PRESETS,
    Settings,
    anchor_paths,
    flatten,
    is_url,
    override,
    preset,
    read_settings,
    read_toml,
)
from jaxgpt.config.schema import Config, Data, Model, Optim, Sample, Train

__all__ = [
    "KEYS",
    "PRESETS",
    "Config",
    "Data",
    "Model",
    "Optim",
    "Sample",
    "Settings",
    "Train",
    "anchor_paths",
    "flatten",
    "is_url",
    "override",
    "preset",
    "read_settings",
    "read_toml",
]
