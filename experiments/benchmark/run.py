"""Time jaxgpt beside its peers, and print a Markdown table.

    python experiments/benchmark/run.py --text tiny_shakespeare.txt

It needs torch, and transformers for the GPT-2 and SmolLM2 rows. Our figures come from the `jaxgpt`
command, with a warm compilation cache. Rows that end in `-cold`, and the tasks, start from an
empty one.
"""

import argparse
import fnmatch
import platform
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from rows import Bench, Row
from sizes import Sized
from timing import in_turns, run, spread

from jaxgpt.accel.machine import core_count


def measure(name: str, row: Row, rounds: int) -> str:
    finished = [row.ours()]  # This one fills the compilation cache.

    def ours() -> float:
        finished.append(row.ours())
        return row.figure(finished[-1])

    if row.peer and row.peer_name.startswith("PyTorch"):
        row.peer()  # Its first steps allocate.
    own, *peer = in_turns(rounds, *filter(None, [ours, row.peer]))
    ratio = statistics.median(b / a for a, b in zip(own, peer[0], strict=True)) if peer else None
    loss = finished[-1].json["valid_loss"] if name.startswith("train") else None
    cells = [
        name + (f" (loss {loss:.3f})" if loss else ""),
        spread(own),
        f"{spread(peer[0])}, {row.peer_name}" if peer else "",
        f"{ratio:.1f}×" if ratio else "",
        f"{max(done.megabytes for done in finished[1:]):,.0f} MB",
    ]
    return f"| {' | '.join(cells)} |"


def machine(python: str) -> str:
    script = "import importlib.metadata as m; print(m.version('jax'))"
    jax = subprocess.check_output([python, "-c", script], text=True).strip()
    torch = subprocess.check_output(
        [sys.executable, "-c", script.replace("jax", "torch")], text=True
    )
    info = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    cpu = next((x.partition(": ")[2] for x in info if "model name" in x), platform.machine())
    return f"{cpu}, {core_count()} cores; jax {jax}, torch {torch.strip()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, required=True, help="running text of about 1 MB")
    parser.add_argument("--names", type=Path, help="a list; else the bundled names")
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns of row names")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--python", default=sys.executable, help="runs jaxgpt, to try another jax")
    parser.add_argument(
        "--against",
        nargs=2,
        action="append",
        default=[],
        metavar=("ROW", "COMMAND"),
        help="time another program's whole command in turns with a row",
    )
    args = parser.parse_args()
    print(
        machine(args.python),
        "\n\n| Work | jaxgpt | Peer | Ratio | Peak memory |\n|---|---|---|---|---|",
    )
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args, Path(scratch))
        rows = bench.rows() | Sized(bench, 1).rows() | Sized(bench, 10).rows()
        for name, make in rows.items():
            if any(fnmatch.fnmatch(name, pattern) for pattern in args.only):
                row = make()
                if command := shlex.split(dict(args.against).get(name, "")):
                    row = row._replace(
                        peer=lambda c=command: run(c).seconds, peer_name="the given command"
                    )
                print(measure(name, row, args.rounds), flush=True)


if __name__ == "__main__":
    main()
