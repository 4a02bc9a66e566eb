"""The HTTP interface: a request in, one library call, JSON out."""

import asyncio
import importlib.metadata
from concurrent.futures import Executor
from pathlib import Path
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, Response
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline

from jaxgpt.config import PRESETS
from jaxgpt.data.files import read_content
from jaxgpt.errors import UserError
from jaxgpt.runs.inspection import inspect_ids, token_texts
from jaxgpt.runs.run import Run
from jaxgpt.sampling.text import encode_prompt, novelty
from jaxgpt.server import bodies
from jaxgpt.server.guard import Guard, refusal
from jaxgpt.server.service import Conflict, Service, check_replaceable, replaceable

PAGE = Path(__file__).with_name("page")
CURVE_POINTS = 500


class Answer(JSONResponse):
    """The command line's encoding, in which a number that is not finite is null."""

    def render(self, content: object) -> bytes:
        return msgspec.json.encode(content)


def create_app(service: Service, writer: Executor, token: str | None = None) -> FastAPI:
    """`writer` runs /load and /train one after another, so that waiting ones hold no thread."""
    app = FastAPIOffline(
        title="jaxgpt",
        version=importlib.metadata.version("jaxgpt"),
        redoc_url=None,
        static_url="/swagger",
    )
    # The guard checks the token. This only gives the OpenAPI page a field for it.
    api = APIRouter(dependencies=[Depends(HTTPBearer(auto_error=False))] if token else [])

    @api.post("/load")
    async def load(body: bodies.Load) -> Answer:
        """Begin a run on a text. A run that has been trained answers 409."""
        if not body.beside:
            check_replaceable(service.run)  # Without waiting for any training to end.

        def work() -> Answer:
            run = service.load(body.text, body.preset, body.beside)
            content = read_content(run.config.data)
            return Answer(
                {"documents": 1 if isinstance(content, str) else len(content)} | facts(run)
            )

        return await asyncio.wrap_future(writer.submit(work))

    @api.post("/train")
    async def train(body: bodies.Train) -> Answer:
        """Continue the schedule. The answer comes once the steps are on the disk."""
        return Answer(facts(await asyncio.wrap_future(writer.submit(service.train, body.steps))))

    @api.post("/sample")
    def sample(body: bodies.Sample | None = None) -> Answer:
        """Generate text, as `jaxgpt sample --json` does."""
        settings = body.model_dump(exclude_none=True) if body else {}
        return Answer(samples(service.current(), **settings))

    @api.post("/attention")
    def attention(body: bodies.Attention) -> Answer:
        """What the last token attends to (layer, head, T), and the likeliest tokens after it."""
        return Answer(last_attention(service.current(), body.prompt, body.tokens))

    @api.get("/status")
    async def status() -> Answer:
        """Where the run stands."""
        run = service.run
        known = facts(run) if run else {"run": str(service.path), "status": "empty", "step": 0}
        return Answer(known | {"replaceable": replaceable(run), "presets": list(PRESETS)})

    @api.get("/curve")
    def curve(points: Annotated[int, Query(ge=1, le=10_000)] = CURVE_POINTS) -> Answer:
        """Pairs of step and loss, also while training runs. Training losses are span means."""
        return Answer(loss_curve(service.current().metrics, points))

    @app.get("/", include_in_schema=False)
    async def page() -> FileResponse:
        return FileResponse(PAGE / "index.html")

    app.include_router(api)
    app.mount("/page", StaticFiles(directory=PAGE))
    app.exception_handler(UserError)(explain)
    app.exception_handler(RequestValidationError)(explain_invalid)
    app.add_middleware(Guard, token=token)
    return app


async def explain(request: Request, error: UserError) -> Response:
    return refusal(409 if isinstance(error, Conflict) else 422, str(error))


async def explain_invalid(request: Request, error: RequestValidationError) -> Response:
    """One line, which does not repeat the input."""
    first = error.errors()[0]
    names = [part for part in first["loc"] if isinstance(part, str)]
    return refusal(422, f"{names[-1][:100]}: {first['msg']}; /docs has the fields and their limits")


def facts(run: Run) -> dict[str, object]:
    return {
        "run": str(run.path),
        "status": run.status,
        "step": run.step,
        "steps": run.config.train.steps,
        "loss": run.train_loss,
        "valid_loss": run.valid_loss,
        **run.measured,
        "best_step": run.progress.best_step,
        "train_seconds": run.progress.seconds,
        "mode": run.config.data.mode,
        "vocabulary": run.tokenizer.vocab_size,
        "parameters": run.parameters,
        "sample": run.config.sample,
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
    seen = inspect_ids(run, ids)
    return {
        "tokens": seen.tokens,
        "dropped": seen.dropped,
        "next": [candidate._asdict() for candidate in seen.next()],
        "attention": seen.attention[:, :, -1].tolist(),
    }


def loss_curve(metrics: list[dict[str, Any]], points: int) -> dict[str, object]:
    size = max(1, -(-len(metrics) // points))
    spans = [metrics[first : first + size] for first in range(0, len(metrics), size)]
    return {
        "train": [(span[-1]["step"], sum(m["loss"] for m in span) / len(span)) for span in spans],
        "valid": [(m["step"], m["valid_loss"]) for m in metrics if m.get("valid_loss") is not None],
    }
