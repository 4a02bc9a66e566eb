"""The work that is timed: each row's command, its figure and its peer."""

import argparse
import functools
import runpy
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from scripts import DECODE, FINE_TUNE, NAMES_PER_SECOND
from timing import Finished, flags, run

import jaxgpt
from jaxgpt.accel.machine import core_count

SHAPES = {
    "step-narrow": {"model.width": 32, "model.context": 16, "train.batch": 32, "train.steps": 400},
    "step-wide": {"model.width": 512, "model.layers": 2, "train.batch": 8, "train.steps": 20},
    "step-long": {"model.context": 512, "train.batch": 2, "train.steps": 30},
    "step-word": {"data.tokenizer": "word", "train.steps": 30},
    "step-bpe": {"data.tokenizer": "bpe", "train.steps": 40},
}
# The published adder of 777 parameters has this shape, with two more tokens and three positions.
ADDER = {"model.width": 7, "optim.name": "adamw", "train.batch": 512, "train.steps": 500}
QUICK = ("--sample.count=0", "--data.valid=0.002")
RATES = [0.001, 0.002, 0.003, 0.005, 0.01, 0.015, 0.02, 0.03]
MODELS = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M"}
TUNING = {"train.batch": 4, "model.context": 128, "train.steps": 6}
ANSWERS = {"train.batch": 32, "data.answer_field": "answer", "train.steps": 6}


class Row(NamedTuple):
    ours: Callable[[], Finished]
    figure: Callable[[Finished], float] = lambda done: done.seconds
    peer: Callable[[], float] | None = None
    peer_name: str = ""


def step_seconds(done: Finished) -> float:
    return done.json["tokens"] / done.json["tokens_per_second"] / done.json["step"]


def transformers(script: str, *arguments: Any) -> tuple[Callable[[], float], str]:
    return lambda: float(run([sys.executable, "-c", script, *arguments]).output), "transformers"


class Bench:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.python, self.scratch = args.python, scratch
        self.names = {"data.path": str(args.names.resolve())} if args.names else {}
        self.text = {"data.path": str(args.text.resolve())}
        self.peers: dict[Any, tuple[Callable[[], float], str]] = {}

    def command(self, *arguments: Any, **env: str) -> Callable[[], Finished]:
        return lambda: run([self.python, "-m", "jaxgpt", *arguments, "--json"], **env)

    def cold(self, *arguments: Any) -> Finished:
        folder = tempfile.mkdtemp(dir=self.scratch)
        return self.command(*arguments, JAX_COMPILATION_CACHE_DIR=folder)()

    def whole(self, name: str, *arguments: Any) -> dict[str, Callable[[], Row]]:
        """A command's first run, and its repeat."""
        return {
            f"{name}-cold": lambda: Row(lambda: self.cold(*arguments)),
            name: lambda: Row(self.command(*arguments)),
        }

    def after_training(self, command: str) -> Row:
        """A command's first use of a new run, beside its repeat."""

        def first() -> Finished:
            home = Path(tempfile.mkdtemp(dir=self.scratch))
            cache = {"JAX_COMPILATION_CACHE_DIR": str(home / "cache")}
            self.command("train", self.text["data.path"], "--out", home / "run", **cache)()
            repeats.append(self.command(command, home / "run", **cache))
            return repeats[-1]()

        repeats: list[Callable[[], Finished]] = []
        return Row(first, peer=lambda: repeats[-1]().seconds, peer_name="its repeat")

    def torch(self, preset: str, settings: dict[str, Any]) -> tuple[Callable[[], float], str]:
        import peer

        config = jaxgpt.preset(preset, settings)
        config = jaxgpt.for_dataset(config, jaxgpt.load_dataset(config))
        if config not in self.peers:
            step, how = peer.tuned(config, min(config.train.steps, 1000))
            self.peers[config] = step, f"PyTorch, {how}"
        return self.peers[config]

    def step(self, preset: str, settings: dict[str, Any]) -> Row:
        quick = QUICK[:1] if jaxgpt.preset(preset).data.task else QUICK
        ours = self.command("train", "--preset", preset, *flags(settings), *quick)
        return Row(ours, step_seconds, *self.torch(preset, settings))

    def bfloat16(self, settings: dict[str, Any]) -> Row:
        train = ("train", "--preset=nanogpt-cpu", *flags(self.text | settings), *QUICK)
        ours, full = self.command(*train, "--train.dtype=bfloat16"), self.command(*train)
        return Row(ours, step_seconds, lambda: step_seconds(full()), "float32")

    def study(self, name: str, seeds: int, rates: list[float], more: str = "") -> Path:
        data = f"set.data.path = '{self.names['data.path']}'" if self.names else ""
        path = self.scratch / f"{name}.toml"
        path.write_text(
            f"preset = 'microgpt'\nseeds = {seeds}\n{data}\ngrid.optim.lr = {rates}\n{more}"
        )
        return path

    def sweep_step(self) -> Row:
        """The time spent on steps, by a worker on each core, over all 256,000 of them."""
        ours, steps = (
            self.command("sweep", self.study("sweep", 32, RATES)),
            256_000 * core_count(),
        )
        return Row(
            ours, lambda d: d.json["train_seconds"] / steps, *self.torch("microgpt", self.names)
        )

    def makemore_sweep(self) -> Row:
        settings = self.names | {"train.steps": 300}
        lines = [f"set.{key} = {value!r}" for key, value in settings.items()]
        path = self.scratch / "makemore.toml"
        path.write_text("\n".join(["preset = 'makemore'", "seeds = 8", *lines]))
        alone = self.command("train", "--preset=makemore", *flags(settings), "--sample.count=0")
        return Row(
            self.command("sweep", path),
            lambda d: d.seconds / 8,
            lambda: alone().seconds,
            "jaxgpt train",
        )

    def sums(self) -> Row:
        """Every sum of two numbers below 100, as minGPT's adder writes them."""
        lines = (f"{a:02}+{b:02}={f'{a + b:03}'[::-1]}" for a in range(100) for b in range(100))
        (path := self.scratch / "sums.txt").write_text("\n".join(lines))
        return Row(lambda: self.cold("train", path, "--data.answer-after==", "--train.target=0.99"))

    def sample(self) -> Row:
        out = self.scratch / "nanogpt"
        self.command(
            "train", "--preset=nanogpt-cpu", *flags(self.text), "--stop-at=50", "--out", out
        )()
        return Row(self.command("sample", out, "--count=10", "--length=500"))

    def imported(self, name: str) -> Path:
        if not (out := self.scratch / name).exists():
            self.command("import", MODELS[name], "--out", out)()
        return out

    def decode(self, name: str, batch: int) -> Row:
        out = self.imported(name)
        return Row(
            lambda: run([self.python, "-c", DECODE, "jaxgpt", out, batch]),
            lambda done: float(done.output),
            *transformers(DECODE, "transformers", MODELS[name], batch),
        )

    def fine_tune(self, name: str) -> Row:
        init = self.imported(name)
        ours = self.command("train", "--init", init, *flags(self.text | TUNING), *QUICK)
        return Row(ours, step_seconds, *transformers(FINE_TUNE, MODELS[name], *TUNING.values()))

    def fine_tune_on_answers(self, name: str) -> Row:
        write_pairs = runpy.run_path(str(Path(__file__).parents[1] / "fine_tuning.py"))[
            "write_pairs"
        ]
        file, init = write_pairs(self.scratch / "pairs.jsonl"), self.imported(name)
        ours = self.command("train", file, "--init", init, *flags(ANSWERS), QUICK[0])
        sizes = ANSWERS["train.batch"], file, ANSWERS["train.steps"]
        return Row(ours, step_seconds, *transformers(FINE_TUNE, MODELS[name], *sizes))

    def rows(self) -> dict[str, Callable[[], Row]]:
        tenth = flags(self.text | {"data.valid": 0.1, "data.test": 0, "data.split": "end"})
        rates = [0.001, 0.003, 0.01, 0.03, 0.1]
        arms = "[arms.relu]\n[arms.gelu]\nmodel.activation = 'gelu'"
        return {
            "step-microgpt": lambda: self.step("microgpt", self.names | {"train.steps": 50_000}),
            "step-makemore": lambda: self.step("makemore", self.names | {"train.steps": 1000}),
            "step-nanogpt-cpu": lambda: self.step("nanogpt-cpu", self.text | {"train.steps": 200}),
            **{
                name: functools.partial(self.step, "nanogpt-cpu", self.text | shape)
                for name, shape in SHAPES.items()
            },
            "bfloat16": lambda: self.bfloat16({"train.steps": 200}),
            "bfloat16-wide": lambda: self.bfloat16(SHAPES["step-wide"]),
            "step-grokking": lambda: self.step("grokking", {"train.steps": 60}),
            "step-adder": lambda: self.step("adder", ADDER),
            "task-sums": self.sums,
            "task-adder": lambda: Row(lambda: self.cold("train", "--preset=adder")),
            "step-sweep": self.sweep_step,
            **self.whole("train", "train"),
            **self.whole("train-lines", "train", "--preset=lines", *flags(self.names)),
            **self.whole("train-text", "train", "--preset=text", *tenth),
            "train-text-medium": lambda: Row(self.command("train", "--preset=text-medium", *tenth)),
            **self.whole("sweep-256", "sweep", self.study("sweep", 32, RATES)),
            "sweep-4096": lambda: Row(self.command("sweep", self.study("large", 512, RATES))),
            "sweep-makemore": self.makemore_sweep,
            **self.whole("compare", "compare", self.study("compare", 10, rates, arms)),
            **{
                f"first-{name}": functools.partial(self.after_training, name)
                for name in ("sample", "eval", "inspect")
            },
            "sample-text": self.sample,
            "sample-name": lambda: Row(
                lambda: run([self.python, "-c", NAMES_PER_SECOND]), lambda d: float(d.output)
            ),
            **{
                f"decode-{name}-{batch}": functools.partial(self.decode, name, batch)
                for name in MODELS
                for batch in (1, 16)
            },
            "step-smollm2": lambda: self.fine_tune("smollm2"),
            "step-smollm2-answers": lambda: self.fine_tune_on_answers("smollm2"),
            "import-smollm2": lambda: Row(self.command("import", MODELS["smollm2"], "--out=run")),
            "help": lambda: Row(lambda: run([self.python, "-m", "jaxgpt", "--help"])),
        }
