"""The GPU tests and benchmarks, within 8 minutes. Figures reach the file as they are measured.

    python experiments/benchmark/gpu.py [PART ...] [--text tiny_shakespeare.txt] [--out gpu.json]

Each part is a process of its own with a time limit, so one failure costs only that part.
Without `--text`, `text-large` trains on random characters, which shows its speed but no loss.
`--rehearse` shrinks the work, to try the script itself on a CPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from timing import flags
from workloads import GPT2, random_text, random_words

HERE = Path(__file__).resolve().parent
BUDGET_SECONDS = 470
JAXGPT = (sys.executable, "-m", "jaxgpt")
PEER = """
import json, sys, jaxgpt, peer
config = jaxgpt.configure(settings=json.loads(sys.argv[1]), preset="gpt2")
step = peer.stepper(config, 10, compiled=True)
step()
tokens = config.train.batch * config.model.context
print(json.dumps({"tokens_per_second": tokens / min(step(), step())}))
"""


def parts(
    args: argparse.Namespace, folder: Path
) -> dict[str, tuple[int, list[Any], dict[str, str]]]:
    """The time limit, command and environment of each part, the most telling first."""
    gpt2 = GPT2 | random_words(folder) | {"train.steps": 100}
    text = random_text(folder) | ({"data.path": args.text.resolve()} if args.text else {})
    if args.rehearse:
        small = {"model.layers": 1, "model.width": 48, "model.heads": 2, "model.context": 16}
        small |= {"train.batch": 2, "train.steps": 3}
        gpt2, text = gpt2 | small, text | small
    (study := folder / "sweep.toml").write_text(
        f"preset = 'microgpt'\nseeds = {2 if args.rehearse else 512}\n"
        "grid.optim.lr = [0.001, 0.002, 0.003, 0.005, 0.01, 0.015, 0.02, 0.03]\n"
    )
    train = [*JAXGPT, "train", "--json", "--sample.count=0"]
    free = {"XLA_FLAGS": "--xla_gpu_exclude_nondeterministic_ops=false"}
    tests = [sys.executable, "-m", "pytest", "-q", HERE.parents[1] / "tests/accel/test_gpu.py"]
    return {
        "gpt2": (90, [*train, "--preset=gpt2", *flags(gpt2)], {}),
        "tests": (100, tests, {}),
        "text-large": (70, [*train, "--preset=text-large", *flags(text)], {}),
        "sweep": (60, [*JAXGPT, "sweep", study, "--json"], {}),
        "gpt2-unrepeatable": (90, [*train, "--preset=gpt2", *flags(gpt2)], free),
        "gpt2-pytorch": (
            150,
            [sys.executable, "-c", PEER, json.dumps(gpt2)],
            {"PYTHONPATH": os.pathsep.join([str(HERE), *sys.path])},
        ),
    }


def attempt(command: list[Any], limit: float, folder: Path, env: dict[str, str]) -> dict[str, Any]:
    began = time.perf_counter()
    options = {"cwd": folder, "env": os.environ | env, "capture_output": True, "text": True}
    try:
        done = subprocess.run(list(map(str, command)), timeout=limit, **options)
    except subprocess.TimeoutExpired:
        return {"error": f"not done within {limit:.0f} s"}
    result: dict[str, Any] = {"seconds": time.perf_counter() - began}
    if done.returncode:
        return result | {"error": (done.stdout + done.stderr)[-4000:]}
    last = done.stdout.splitlines()[-1]
    result |= json.loads(last) if last.startswith("{") else {"output": last}
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="PART", help="only these parts")
    parser.add_argument("--text", type=Path, help="tiny Shakespeare")
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    deadline = time.monotonic() + BUDGET_SECONDS
    script = (
        "import jax; print(jax.default_backend(), jax.devices()[0].device_kind, jax.__version__)"
    )
    device = subprocess.check_output([sys.executable, "-c", script], text=True).strip()
    if not device.startswith("gpu") and not args.rehearse:
        sys.exit(f"JAX sees no GPU ({device})")
    figures: dict[str, Any] = {"device": device, "rehearsal": args.rehearse}
    with tempfile.TemporaryDirectory() as scratch:
        known = parts(args, Path(scratch))
        if unknown := set(args.names) - set(known):
            parser.error(f"there is no part {unknown.pop()!r}; choose from {', '.join(known)}")
        for name in args.names or known:
            limit, command, env = known[name]
            left = max(min(limit, deadline - time.monotonic()), 0)
            figures[name] = attempt(command, left, Path(scratch), env)
            args.out.write_text(json.dumps(figures, indent=1) + "\n")
            print(name, figures[name], flush=True)


if __name__ == "__main__":
    main()
