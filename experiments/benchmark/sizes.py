"""Every other feature, at its usual size and at a multiple of it."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from rows import Bench, Row
from scripts import FROM_PYTHON
from timing import run

RECORDS = 30_000
DIAGNOSTICS = "grad_norm,weight_norm,update_ratio,activation_rms,max_attention_logit"
UNTRAINED = ("--stop-at=0", "--sample.count=0")


class Sized:
    def __init__(self, bench: Bench, times: int) -> None:
        self.bench, self.times = bench, times
        self.source = Path(bench.text["data.path"])

    def file(self, name: str, content: str) -> Path:
        (path := self.bench.scratch / f"x{self.times}-{name}").write_text(content)
        return path

    def text(self) -> Path:
        return self.file("text.txt", self.source.read_text() * self.times)

    def sums(self, count: int = RECORDS) -> list[tuple[str, str]]:
        operands = np.random.default_rng(0).integers(10_000, size=(count * self.times, 2))
        return [(f"{a}+{b}=", str(a + b)) for a, b in operands]

    def csv(self) -> Path:
        return self.file("sums.csv", "\n".join(map(",".join, [("prompt", "answer"), *self.sums()])))

    def jsonl(self) -> Path:
        records = ({"prompt": prompt, "answer": answer} for prompt, answer in self.sums())
        return self.file("sums.jsonl", "\n".join(map(json.dumps, records)))

    def row(self, *arguments: Any) -> Row:
        return Row(self.bench.command(*arguments))

    def trained(self, name: str, *arguments: Any) -> Path:
        if not (out := self.bench.scratch / f"x{self.times}-{name}").exists():
            self.bench.command("train", *arguments, "--out", out)()
        return out

    def large(self) -> tuple[Any, ...]:
        """A model of 0.8 or 8 million parameters, which only starts and saves."""
        width = f"--model.width={8 * round(16 * self.times**0.5)}"
        return self.source, "--preset=nanogpt-cpu", width, "--data.valid=0", *UNTRAINED

    def long(self) -> Path:
        return self.trained("long", f"--train.steps={1000 * self.times}", "--optim.schedule=wsd")

    def reading(self, file: Path) -> Row:
        return self.row("train", file, "--data.answer-field=answer", *UNTRAINED)

    def from_python(self) -> Row:
        file = self.jsonl()
        return Row(lambda: run([self.bench.python, "-c", FROM_PYTHON, file]))

    def adder(self) -> Path:
        return self.trained("adder", self.csv(), "--data.answer-field=answer", "--train.steps=200")

    def prompts(self) -> Row:
        file = self.file("prompts.txt", "\n".join(prompt for prompt, _ in self.sums(1000)))
        return self.row("sample", self.adder(), "--prompts", file)

    def inspect(self) -> Row:
        length = 32 * self.times
        out = self.trained("inspected", self.source, f"--model.context={length}", *UNTRAINED)
        return self.row("inspect", out, "--prompt", self.source.read_text()[:length])

    def search(self) -> Row:
        ranges = "random.optim.lr = {log = [1e-4, 1]}\nrandom.optim.b1 = {linear = [0.5, 0.99]}"
        design = f"preset = 'microgpt'\nsearch = 'adaptive'\nbudget = {32 * self.times}\n{ranges}"
        return self.row("sweep", self.file("search.toml", design))

    def compile(self) -> Row:
        deep = ("--preset=nanogpt-cpu", f"--model.layers={4 * self.times}", "--data.valid=0")
        arguments = ("train", self.source, *deep, "--stop-at=1", "--sample.count=0")
        return Row(lambda: self.bench.cold(*arguments))

    def rows(self) -> dict[str, Callable[[], Row]]:
        row, trained, steps = self.row, self.trained, 1000 * self.times
        rows = {
            "eval": lambda: row("eval", trained("text", self.source), self.text()),
            "prepare": lambda: row("prepare", self.text(), "--out=corpus"),
            "csv": lambda: self.reading(self.csv()),
            "jsonl": lambda: self.reading(self.jsonl()),
            "python": self.from_python,
            "answers": lambda: row("eval", self.adder(), self.csv()),
            "prompts": self.prompts,
            "inspect": self.inspect,
            "log": lambda: row("train", f"--train.steps={steps}", f"--train.log={DIAGNOSTICS}"),
            "from": lambda: row("train", "--from", self.long(), f"--train.steps={2 * steps}"),
            "report": lambda: row("report", self.long()),
            "search": self.search,
            "save": lambda: row("train", *self.large()),
            "resume": lambda: row("train", *self.large(), "--out", trained("large", *self.large())),
            "export": lambda: row("export", trained("large", *self.large()), "--out=model"),
            "compile": self.compile,
        }
        return {f"{name}-x{self.times}": make for name, make in rows.items()}
