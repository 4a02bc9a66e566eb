"""Does the default recipe hold on these files? Prints a Markdown table of test losses.

    python experiments/recipes.py FILE...

Each file gets the preset that `jaxgpt train` would choose, with all its steps. It is compared with
itself at half and twice the rate, and with one run of the published set-up for such a file.
"""

import sys
import tempfile
from pathlib import Path

import jaxgpt

PUBLISHED = {"lines": "makemore", "stream": "nanogpt-cpu"}


def row(file: Path, scratch: Path) -> list[str]:
    config = jaxgpt.configure(file)
    recipe, rate = "lines" if config.data.mode == "lines" else "text", config.optim.lr
    # nanoGPT's preset has a split of its own, and both set-ups must be scored on the same text.
    data = {"data.path": str(file), "data.split": "content", "data.valid": 0.05, "data.test": 0.05}
    arms = {"recipe": {}, "half": {"optim.lr": rate / 2}, "twice": {"optim.lr": 2 * rate}}
    study = jaxgpt.compare(
        preset=recipe, set=data, arms=arms, seeds=4, out=scratch / "study", report=False
    )
    own = [result.test_loss for result in study.results if result.arm == "recipe"]
    others = [f"{d.difference:+.3f}, {d.verdict}" for d in study.comparison.differences]
    # The published set-ups too keep their best model, or they would lose by overfitting alone.
    settings = data | {"train.keep": "best", "train.eval_every": 250}
    published = jaxgpt.train(jaxgpt.preset(PUBLISHED[config.data.mode], settings), scratch / "run")
    losses = (sum(own) / len(own), published.evaluate(split="test").loss)
    size = f"{file.stat().st_size / 1e3:,.0f} KB"
    return [file.name, size, f"`{recipe}`", *(f"{loss:.3f}" for loss in losses), *others]


if __name__ == "__main__":
    jaxgpt.setup()
    print("| File | Size | Recipe | Loss | Published set-up | Half the rate | Twice the rate |")
    print("|---" * 7 + "|")
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            print("|", " | ".join(row(Path(name).resolve(), Path(scratch))), "|", flush=True)
