"""What the service says about a run, as plain data."""

import functools
from typing import Any

import msgspec

from jaxgpt.config import PRESETS, preset
from jaxgpt.errors import UserError
from jaxgpt.runs.inspection import inspect_ids, token_texts
from jaxgpt.runs.run import Run
from jaxgpt.sampling.text import encode_prompt, novelty
from jaxgpt.server import bodies
from jaxgpt.server.loading import replaceable
from jaxgpt.server.service import Served, Service


@functools.cache
def text_presets() -> list[str]:
    """Those that need no answers marked in the text."""
    return [name for name in PRESETS if preset(name).train.metric == "loss"]


def status(service: Service, name: str | None) -> dict[str, object]:
    path = service.path(name)
    training = service.training == path  # First, so that no step that it waits for is missed.
    model = service.served(path)
    known = facts(model) if model else {"run": str(path), "status": "empty", "step": 0}
    return known | {
        "training": training,
        "replaceable": replaceable(model.run if model else None),
        "runs": list(map(str, service.paths)),
        "presets": text_presets(),
    }


def facts(model: Served) -> dict[str, object]:
    run = model.run
    return {
        **model.version._asdict(),
        "status": run.status,
        "steps": run.config.train.steps,
        "resumable": model.resumable,
        "loss": run.train_loss,
        "valid_loss": run.valid_loss,
        **run.measured,
        "best_step": run.progress.best_step,
        "train_seconds": run.progress.seconds,
        "mode": run.config.data.mode,
        "vocabulary": run.tokenizer.vocab_size,
        "parameters": run.parameters,
        "sample": run.config.sample,
        "max_count": min(bodies.MAX_COUNT, bodies.MAX_TOKENS // run.config.sample.length),
    }


def check_prompt(run: Run, prompt: str) -> None:
    if run.config.data.has_answers and not prompt:
        example, _ = run.held_out(1)[0].texts(run.tokenizer)
        raise UserError(f"this model answers prompts; give one, such as {example[:200]!r}")


def samples(run: Run, pieces: bool = False, **settings: Any) -> dict[str, object]:
    asked = msgspec.structs.asdict(run.config.sample) | settings
    if asked["count"] * asked["length"] > bodies.MAX_TOKENS:
        raise UserError(
            f"count × length is {asked['count']:,} × {asked['length']:,}, over the limit of "
            f"{bodies.MAX_TOKENS:,} tokens; lower one"
        )
    if pieces:
        check_prompt(run, asked["prompt"])
    drawn = run.sample(**settings)
    answer: dict[str, object] = {"samples": drawn, **novelty(drawn)}
    if pieces:
        prompt = encode_prompt(asked["prompt"], run.tokenizer, run.config)
        tail = prompt[-1:]  # Enough to tell whether a word needs a space before it.
        answer["prompt_pieces"] = token_texts(prompt, run.tokenizer)
        answer["pieces"] = [token_texts(tail + one.tokens, run.tokenizer)[1:] for one in drawn]
    return answer


def last_attention(run: Run, prompt: str, tokens: list[int]) -> dict[str, object]:
    check_prompt(run, prompt)
    ids, model = encode_prompt(prompt, run.tokenizer, run.config) + tokens, run.config.model
    if model.layers * model.heads * min(len(ids), model.context) ** 2 > bodies.MAX_WEIGHTS:
        raise UserError(
            f"attention over {len(ids):,} tokens is over the limit of {bodies.MAX_WEIGHTS:,} "
            "weights; send fewer, or use jaxgpt inspect"
        )
    inspection = inspect_ids(run, ids)
    return {
        "tokens": inspection.tokens,
        "dropped": inspection.dropped,
        "next": [candidate._asdict() for candidate in inspection.next()],
        "attention": inspection.attention[:, :, -1].tolist(),
    }


def loss_curve(metrics: list[dict[str, Any]], points: int) -> dict[str, object]:
    size = max(1, -(-len(metrics) // points))
    spans = [metrics[first : first + size] for first in range(0, len(metrics), size)]
    return {
        "train": [(span[-1]["step"], sum(m["loss"] for m in span) / len(span)) for span in spans],
        "valid": [(m["step"], m["valid_loss"]) for m in metrics if m.get("valid_loss") is not None],
    }
