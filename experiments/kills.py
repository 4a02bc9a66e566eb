"""Kill `train`, `sweep` and `prepare` at random moments, and check that each ends as if unbroken.

python experiments/kills.py [KILLS]
"""

import itertools
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STUDY = """
preset = "microgpt"
seeds = 16
set.train = {steps = 2000, save_every = 500}
grid.optim.lr = [0.003, 0.01, 0.03]
"""
# A command, and the files that must come out the same.
COMMANDS = [
    ("train --train.steps 10000 --train.save-every 500 --train.eval-every 1000", "metrics.jsonl"),
    ("sweep study.toml", "results.csv"),
    ("prepare text.txt --data.vocab-size 500", "*.bin"),
]


def finishes(command: str, out: Path, seconds: float | None = None) -> bool:
    """Whether the command ended before it was sent SIGKILL."""
    arguments = [sys.executable, "-m", "jaxgpt", *command.split(), "--out", out]
    try:
        subprocess.run(arguments, cwd=out.parent, timeout=seconds, check=True, capture_output=True)
    except subprocess.TimeoutExpired:
        return False
    return True


def contents(folder: Path, pattern: str) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.glob(pattern)}


def main(folder: Path, total: int) -> None:
    chance = random.Random(0)
    (folder / "study.toml").write_text(STUDY)
    (folder / "text.txt").write_text(" ".join(str(chance.randrange(10**4)) for _ in range(400_000)))
    for command, pattern in COMMANDS:
        name = command.split()[0]
        finishes(command, folder / f"{name}-warm-up")
        began = time.monotonic()
        finishes(command, folder / name)
        whole, expected = time.monotonic() - began, contents(folder / name, pattern)
        kills = 0
        for trial in itertools.count(1):
            out = folder / f"{name}-{trial}"
            while not finishes(command, out, chance.uniform(0.2, 1.1) * whole):
                kills += 1
            if not expected or contents(out, pattern) != expected:
                sys.exit(f"{name}: trial {trial} differs from an unbroken run")
            if kills >= total / len(COMMANDS):
                break
        print(f"{name}: {kills} kills in {trial} trials, each equal to an unbroken run", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 100)
