"""Running a command to time it, and taking turns with a peer."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

# A child's peak memory starts at its parent's, so a small process stands between the two.
LAUNCHER = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
seconds = time.perf_counter() - began
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print("\\n", seconds, peak / (1e6 if sys.platform == "darwin" else 1e3))
"""


class Finished(NamedTuple):
    seconds: float
    megabytes: float
    output: str

    @property
    def json(self) -> dict[str, Any]:
        return json.loads(self.output)


def run(command: Sequence[Any], **env: str) -> Finished:
    """Run a command in an empty folder."""
    with tempfile.TemporaryDirectory() as folder:
        launch = [sys.executable, "-c", LAUNCHER, *map(str, command)]
        done = subprocess.run(
            launch, cwd=folder, env=os.environ | env, capture_output=True, text=True
        )
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr[-2000:]}")
    output, _, figures = done.stdout.rstrip().rpartition("\n")
    seconds, megabytes = figures.split()
    return Finished(float(seconds), float(megabytes), output)


def flags(settings: dict[str, Any]) -> list[str]:
    return [f"--{key}={value}" for key, value in settings.items()]


def in_turns(rounds: int, *contenders: Callable[[], float]) -> list[list[float]]:
    """Each contender's figures. Turns spread a machine's slow spells over all of them."""
    taken = [[contender() for contender in contenders] for _ in range(rounds)]
    return [list(column) for column in zip(*taken, strict=True)]


def spread(seconds: Sequence[float]) -> str:
    """The median, and the range."""
    middle = statistics.median(seconds)
    scale, unit = (1, "s") if middle >= 0.1 else (1e3, "ms") if middle >= 1e-3 else (1e6, "µs")
    low, middle, high = (f"{value * scale:.3g}" for value in (min(seconds), middle, max(seconds)))
    return f"{middle} {unit} ({low}–{high})"
