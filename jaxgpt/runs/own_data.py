"""Keeping data that came from Python in the directory of the run or study that uses it."""

from pathlib import Path

from jaxgpt.config import PATH_KEYS, Config, Settings, flatten
from jaxgpt.data.reading import FROM_PYTHON
from jaxgpt.storage.files import write_whole


def keep_data(settings: Settings | Config, directory: Path, copy: bool = True) -> dict[str, str]:
    """The paths of those files within `directory`, by key. A name tells a file's content."""
    flat, moved = flatten(settings), {}
    for key in PATH_KEYS:
        if isinstance(source := flat.get(key), str) and FROM_PYTHON.fullmatch(Path(source).name):
            target = directory.resolve() / "data" / Path(source).name
            if copy and not target.exists() and Path(source).exists():
                target.parent.mkdir(exist_ok=True)
                write_whole(target, Path(source).read_bytes())
            moved[key] = str(target)
    return moved
