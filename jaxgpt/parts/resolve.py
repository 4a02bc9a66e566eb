"""From the names in a config to the parts and options that they stand for just now."""

from msgspec.structs import replace

from jaxgpt.config import Config, Model, Option
from jaxgpt.errors import UserError, unknown
from jaxgpt.parts.registry import TABLES, Pinned

# Each comes after those that it may call.
MODEL_PARTS = ("norm", "activation", "attention", "mlp", "block")


def model_parts(model: Model) -> list[tuple[str, str]]:
    return [(f"model.{field}", getattr(model, field)) for field in MODEL_PARTS]


def parts_in_use(config: Config) -> list[tuple[str, str]]:
    """Config keys, each with a name that it holds."""
    others = [("optim.name", config.optim.name), ("train.loss", config.train.loss)]
    others += [("data.task", config.data.task)] if config.data.task else []
    return model_parts(config.model) + others + [("train.log", name) for name in config.train.log]


def pinned(model: Model, again: bool = False) -> Model:
    """The model with its plugins pinned. Pinning `again` shows a change in what they read."""
    for field in MODEL_PARTS:
        name = getattr(model, field)
        pin = TABLES[f"model.{field}"][name].pin
        if pin and (again or not isinstance(name, Pinned)):
            model = replace(model, **{field: pin(model)})
    return model


def resolved(config: Config) -> Config:
    """With its options filled in and its plugins pinned: to compute with, not to store."""
    model, optim, train = pinned(with_options(config).model), config.optim, config.train

    def pin(key: str, name: str) -> str:
        part = TABLES[key][name]
        return part.pin(model) if part.pin and not isinstance(name, Pinned) else name

    log = tuple(pin("train.log", name) for name in train.log)
    return replace(
        config,
        model=model,
        optim=replace(optim, name=pin("optim.name", optim.name)),
        train=replace(train, loss=pin("train.loss", train.loss), log=log),
    )


def declared_options(config: Config, section: str = "") -> dict[str, Option]:
    """The defaults of the options of the parts that a config names, or that a `section` does."""
    parts = [TABLES[key][name] for key, name in parts_in_use(config) if key.startswith(section)]
    declared: dict[str, Option] = {}
    for name, default in (item for part in parts for item in part.options.items()):
        if declared.setdefault(name, default) != default and name not in config.options:
            raise UserError(f"two parts give options.{name} different defaults; set or rename it")
    return declared


def with_options(config: Config, section: str = "") -> Config:
    """The config with every option of its parts, each of the type of its default."""
    options = declared_options(config, section)
    for name, value in config.options.items():
        if not options:
            raise UserError(f"options.{name} is set, but no part in use has options; name the part")
        if name not in options:
            raise unknown("option", name, options, " (only the parts in use count)")
        kind = type(options[name])
        numbers = {kind, type(value)} == {int, float}
        if not (kind in (type(value), str) or (numbers and kind(value) == value)):
            raise UserError(f"options.{name} cannot be {value!r}: expected {kind.__name__}")
        options[name] = kind(value)
    return replace(config, model=replace(config.model, options=tuple(sorted(options.items()))))
