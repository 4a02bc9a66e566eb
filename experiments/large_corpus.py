"""Prepare a large generated text and train on it, and report each command's peak memory.

    python experiments/large_corpus.py [--gigabytes 1] [--folder DIR]

The peak is the largest resident set, so it includes mapped pages of the token files.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

WORDS = 200_000


def write_text(path: Path, size: int) -> None:
    """Made-up words with Zipf's frequencies, twelve to a line."""
    random = np.random.default_rng(0)
    syllables = [start + vowel for start in "bdfgklmnprstvz" for vowel in "aeiou"]
    lengths = 1 + np.log10(np.arange(1, WORDS + 1)).astype(int) * 3 // 4
    words = np.array(["".join(random.choice(syllables, n)) for n in lengths], object)
    with path.open("wb") as file:
        while file.tell() < size:
            ranks = (WORDS ** random.random((20_000, 12))).astype(int) - 1
            file.write("".join(" ".join(line) + ".\n" for line in words[ranks].tolist()).encode())


def measure(*arguments: object) -> tuple[dict, float]:
    """A command's result, and its peak memory in MB."""
    command = [sys.executable, "-m", "jaxgpt", *map(str, arguments), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"jaxgpt {arguments[0]} failed")
    return json.loads(output), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=1.0, help="of text")
    parser.add_argument("--folder", help="for the files, which are deleted afterwards")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        text, corpus, run = (Path(folder, name) for name in ("text.txt", "corpus", "run"))
        write_text(text, int(args.gigabytes * 1e9))
        print(f"text     {text.stat().st_size / 1e6:,.0f} MB")
        made, peak = measure("prepare", text, "--out", corpus)
        print(f"prepare  {made['tokens']:,} tokens, peak memory {peak:,.0f} MB")
        trained, peak = measure("train", corpus, "--out", run)
        print(f"train    validation loss {trained['valid_loss']:.3f}, peak memory {peak:,.0f} MB")


if __name__ == "__main__":
    main()
