"""Replay microgpt, or its Motoko port, on jaxgpt's model, step and sampler.

    python experiments/replay.py microgpt names.txt
    python experiments/replay.py motoko names.txt --json

Only the chance is foreign: one generator shuffles the list, then draws the weights, then picks the
tokens of the samples, in the order that the program does.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxgpt

SEED = 42


class Xorshift:
    """The Motoko port's xorshift64*, under the method names of `random.Random`."""

    def __init__(self, seed: int) -> None:
        self.state = seed

    def bits(self) -> int:
        self.state ^= self.state >> 12
        self.state ^= (self.state << 25) % 2**64
        self.state ^= self.state >> 27
        return self.state * 0x2545F4914F6CDD1D % 2**64

    def random(self) -> float:
        return (self.bits() >> 11) / 2**53

    def gauss(self, mean: float, std: float) -> float:
        """Twelve uniform draws add up to a variance of 1."""
        return mean + std * (sum(self.random() for _ in range(12)) - 6)

    def shuffle(self, items: list[str]) -> None:
        for last in reversed(range(1, len(items))):
            other = self.bits() % (last + 1)
            items[last], items[other] = items[other], items[last]


Generator = random.Random | Xorshift
GENERATORS: dict[str, type[Generator]] = {"microgpt": random.Random, "motoko": Xorshift}


class Replay(NamedTuple):
    losses: list[float]
    samples: list[str]
    params: dict[str, Any]


def read_list(program: str, path: Path) -> list[str]:
    """microgpt trims each line. The Motoko port takes it as it is, carriage return included."""
    if program == "motoko":
        return list(filter(None, path.read_bytes().decode().split("\n")))
    return list(filter(None, map(str.strip, path.read_text(encoding="utf-8").split("\n"))))


def draw_weights(generator: Generator, config: jaxgpt.Config) -> dict[str, np.ndarray]:
    """microgpt's matrices [out, in] under its own names, row by row."""
    model = config.model
    D, V = model.width, model.vocab_size
    block = {f"attn_w{part}": (D, D) for part in "qkvo"}
    block |= {"mlp_fc1": (4 * D, D), "mlp_fc2": (D, 4 * D)}
    shapes = {"wte": (V, D), "wpe": (model.context, D), "lm_head": (V, D)}
    shapes |= {f"layer{i}.{name}": block[name] for i in range(model.layers) for name in block}
    return {
        name: np.reshape([generator.gauss(0, model.init_std) for _ in range(m * n)], (m, n))
        for name, (m, n) in shapes.items()
    }


def as_params(weights: dict[str, Any], config: jaxgpt.Config) -> dict[str, Any]:
    """microgpt's matrices as jaxgpt's tree: [in, out], stacked by layer."""

    def stacked(*names: str) -> dict[str, np.ndarray]:
        layers = range(config.model.layers)
        joined = [np.concatenate([weights[f"layer{i}.{name}"] for name in names]) for i in layers]
        return {"weight": np.swapaxes(joined, 1, 2)}

    params = {
        "token": np.array(weights["wte"]),
        "position": np.array(weights["wpe"]),
        "embedding_norm": {},
        "blocks": {
            "attention_norm": {},
            "qkv": stacked("attn_wq", "attn_wk", "attn_wv"),
            "project": stacked("attn_wo"),
            "mlp_norm": {},
            "mlp": {"up": stacked("mlp_fc1"), "down": stacked("mlp_fc2")},
        },
        "output": {"weight": np.transpose(weights["lm_head"])},
    }
    return jax.tree.map(lambda leaf: leaf.astype(np.float32), params)


def lay_out(documents: list[str], letters: list[str], config: jaxgpt.Config) -> jaxgpt.Batch:
    """One document a step [steps, T], cut at the context as both programs cut it."""
    context, boundary = config.model.context, len(letters)
    ids = {letter: index for index, letter in enumerate(letters)}
    rows = np.full((config.train.steps, context + 1), -1, np.int32)
    for step, row in enumerate(rows):
        document = documents[step % len(documents)][:context]
        tokens = [boundary, *map(ids.get, document), boundary][: context + 1]
        row[: len(tokens)] = tokens
    return jaxgpt.Batch(np.maximum(rows[:, :-1], 0), rows[:, 1:])


def draw_samples(
    generator: Generator, params: dict[str, Any], letters: list[str], config: jaxgpt.Config
) -> list[str]:
    """One at a time, because each begins with the first draw that the one before left unused."""
    context, boundary = config.model.context, len(letters)
    one = jaxgpt.override(config, sample={"count": 1, "length": context}).sample
    samples: list[str] = []
    draws: list[float] = []
    for _ in range(config.sample.count):
        draws += [generator.random() for _ in range(context - len(draws))]
        [tokens], _, [length] = jaxgpt.generate(
            params, config.model, [boundary], one, end=boundary, uniforms=[draws]
        )
        samples.append("".join(letters[token] for token in tokens[:length] if token != boundary))
        del draws[:length]
    return samples


def replay(program: str, lines: list[str], settings: dict[str, Any] | None = None) -> Replay:
    """What `program` gives on a list, with any changes to the preset `microgpt`."""
    generator = GENERATORS[program](SEED)
    documents, letters = list(lines), sorted(set("".join(lines)))
    generator.shuffle(documents)
    config = jaxgpt.preset("microgpt", settings, model={"vocab_size": len(letters) + 1})
    state = jaxgpt.init_state(config, as_params(draw_weights(generator, config), config))
    state, metrics = jax.lax.scan(jaxgpt.train_step, state, lay_out(documents, letters, config))
    samples = draw_samples(generator, state.params, letters, config)
    return Replay(metrics["loss"].tolist(), samples, state.params)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("program", choices=GENERATORS)
    parser.add_argument("file", type=Path, help="UTF-8 text with one document per line")
    parser.add_argument("--json", action="store_true", help="print every loss and the samples")
    args = parser.parse_args()
    try:
        lines = read_list(args.program, args.file)
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"cannot read {args.file} as UTF-8 text: {error}") from None
    if not lines:
        raise SystemExit(f"{args.file} is empty; give a file with one document per line")
    jaxgpt.enable_cache()
    losses, samples, _ = replay(args.program, lines)
    if args.json:
        print(json.dumps({"losses": losses, "samples": samples}))
        return
    for step in range(100, len(losses) + 1, 100):
        print(f"step {step:4}  loss {losses[step - 1]:.4f}")
    print("", *samples, sep="\n")


if __name__ == "__main__":
    main()
