"""The training runs that a study asks for, each named by all that decides its result."""

import functools
import hashlib
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
from msgspec.structs import replace

from jaxgpt.config import Config, flatten, override
from jaxgpt.data.dataset import Dataset, Split, load_dataset
from jaxgpt.model.init import count_parameters
from jaxgpt.plugins import plugin_digest, uses_plugins
from jaxgpt.runs.directory import essentials
from jaxgpt.studies.design import Candidate, check_count
from jaxgpt.studies.results import Phase
from jaxgpt.training.step import NUMBERS

DEFAULTS = flatten(Config())


class Job(NamedTuple):
    run: str
    structure: str
    """Jobs with equal structure can train in one cohort."""
    phase: Phase
    arm: str
    point: dict[str, Any]
    config: Config
    dataset: Dataset
    parameters: int


def name_of(*facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def text_digest(dataset: Dataset, split: Split) -> str:
    """Equal for equal text, under any tokenizer that keeps its spaces."""
    tokenizer, tokens = dataset.tokenizer, split.tokens.tolist()
    if split.boundaries is None:
        return name_of(tokenizer.decode(tokens))
    edges = itertools.pairwise(split.boundaries.tolist())
    return name_of([tokenizer.decode(tokens[start + 1 : end]) for start, end in edges])


class JobMaker:
    """Reads each data set, and traces each plugin, once for the whole study."""

    def __init__(self) -> None:
        self.dataset = functools.cache(load_dataset)
        self.parameters = functools.cache(count_parameters)
        self.plugins: dict[str, str] = {}

    def jobs(
        self, phase: Phase, arm: Candidate, points: Sequence[dict[str, Any]], seeds: Sequence[int]
    ) -> Iterable[Job]:
        """An arm's `seed` is added to each of `seeds`."""
        check_count(len(points) * len(seeds))
        for point in points:
            config = override(arm.config, point)
            dataset = self.dataset(config.data)
            config = override(config, {"model.vocab_size": dataset.tokenizer.vocab_size})
            # Defaults are left out, so that a setting added in a later release renames nothing.
            changed = {
                k: v for k, v in essentials(config).items() if v != DEFAULTS[k] and k != "seed"
            }
            numbers = {name: changed.pop(f"optim.{name}", None) for name in NUMBERS}
            structure = name_of(changed, dataset.digest)
            if structure not in self.plugins:
                if uses_plugins(config):
                    jax.clear_caches()  # A plugin may read a global that has changed since.
                self.plugins[structure] = plugin_digest(config)
            structure = name_of(structure, self.plugins[structure])
            name = name_of(structure, {k: v for k, v in numbers.items() if v is not None})
            size = self.parameters(config.model)
            for seed in seeds:
                seeded = replace(config, seed=(config.seed + seed) % 2**32)
                yield Job(
                    f"{name}-{seeded.seed}",
                    structure,
                    phase,
                    arm.name,
                    point,
                    seeded,
                    dataset,
                    size,
                )
