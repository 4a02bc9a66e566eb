"""The dataset that a config names: read from files, or made by a task."""

from jaxgpt.config import Config, Data, Model
from jaxgpt.data.dataset import Dataset
from jaxgpt.data.files import read_dataset
from jaxgpt.data.tasks.dataset import load_task
from jaxgpt.data.tasks.table import TASKS
from jaxgpt.data.tokenizers import Tokenizer
from jaxgpt.errors import UserError


def data_settings(config: Config) -> Config:
    """Only what decides the dataset."""
    own = TASKS[config.data.task].options if config.data.task else {}
    options = tuple(item for item in config.model.options if item[0] in own)
    return Config(data=config.data, model=Model(options=options))


def load_dataset(
    config: Config | Data, tokenizer: Tokenizer | None = None, *, any_lines: bool = False
) -> Dataset:
    """The splits and the tokenizer. A task with options needs the whole config."""
    config = Config(data=config) if isinstance(config, Data) else data_settings(config)
    if not config.data.task:
        return read_dataset(config.data, tokenizer, any_lines=any_lines)
    dataset = load_task(config)
    if tokenizer and tokenizer.describe() != dataset.tokenizer.describe():
        raise UserError(f"data.task {config.data.task!r} has other tokens than the model")
    return dataset
