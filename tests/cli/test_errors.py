"""A mistake gives one line with its cause, and writes nothing."""

from pathlib import Path

import pytest

import jaxgpt

FILES = {
    "empty.txt": b"",
    "latin.txt": "zoë\n".encode("latin-1"),
    "upper.txt": b"Anna\n",
    "typo.toml": b"[optim]\nlearning_rate = 0.1\n",
    "broken.toml": b"[optim\n",
}
MISTAKES = {
    "trian": "invalid choice",
    "train missing.txt": "missing.txt: No such file",
    "train ~missing.txt": "~missing.txt: No such file",
    "train empty.txt": "empty.txt is empty",
    "train latin.txt": "--data.encoding",
    "train latin.txt b.txt": "b.txt: No such file",
    "train --preset microgtp": "did you mean 'microgpt'",
    "train --model.widht 8": "did you mean --model.width?",
    "train --lr 0.1": "did you mean --optim.lr?",
    "train --zzz": "see jaxgpt train --help",
    "train --model.width 10": "must divide",
    "train --model.width wide": "model.width cannot be 'wide'",
    "train --model.activation gleu": "model.activation 'gleu'",
    "train --model.norm batch": "model.norm 'batch'",
    "train --model.attention linear": "model.attention 'linear'",
    "train --optim.name adma": "optim.name 'adma'",
    "train --optim.lr nan": "optim.lr",
    "train --model.vocab-size 50": "tokenizer",
    "train --stop-at -1": "-1",
    "train --sample.prompt Q": "'Q'",
    "train --sample.stop \udce9": "not valid text",
    "train --sample.count 10000000 --sample.length 1000": "limit",
    "train --config missing.toml": "missing.toml",
    "train --config typo.toml": "optim.learning_rate",
    "train --config broken.toml": "line 1",
    "train --plugin missing.py": "missing.py",
    "train --out upper.txt": "is a file",
    "sample missing": "not a run",
    "sample RUN --prompt anñ": "'ñ'",
    "sample RUN --temperature -1": "temperature",
    "sample RUN --top-p 0": "top_p",
    "sample RUN --seed -1": "seed",
    "eval RUN upper.txt": "'A'",
    "eval RUN empty.txt": "is empty",
    "eval RUN --split dev": "dev",
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return jaxgpt.train(out=tmp_path_factory.mktemp("run"), stop_at=0)


@pytest.mark.parametrize("command", MISTAKES, ids=ascii)
def test_mistake(cli, run, command):
    for name, content in FILES.items():
        Path(name).write_bytes(content)
    status, out, err = cli(*(run.path if word == "RUN" else word for word in command.split()))
    assert (status, out) == (1, "")
    [line] = err.splitlines()
    assert line.startswith("jaxgpt: error: ") and MISTAKES[command] in line
    assert len(line.replace(str(Path.cwd()), "")) < 400
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == FILES
