"""The command `inspect`."""

import logging
import math
import shutil
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jaxgpt
from jaxgpt.cli.flags import add_run
from jaxgpt.cli.output import Output, number
from jaxgpt.errors import UserError
from jaxgpt.reports.labels import display_width, padded

if TYPE_CHECKING:
    from jaxgpt.runs.inspection import Inspection

log = logging.getLogger("jaxgpt")

SHADES = "·░▒▓█"
SHADE_EDGES = (0.05, 0.15, 0.35, 0.65)
MAX_MAPPED = 64
BAR = 30


def inspect_flags(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--prompt", default="", metavar="TEXT", help="the text to read")
    parser.add_argument("--top", type=int, default=10, metavar="N", help="next tokens to list")
    parser.add_argument("--layer", type=int, metavar="N", help="only this layer, counted from 0")
    parser.add_argument("--head", type=int, metavar="N", help="only this head, counted from 0")
    parser.add_argument("--picture", metavar="FILE", help="also draw a .png, .svg or .pdf")


def inspect(args: Namespace) -> Output:
    """Show likely next tokens, losses and attention for a prompt"""
    if args.top < 1:
        raise UserError(f"--top cannot be {args.top}; give 1 or more")
    run = jaxgpt.load(args.run, args.step)
    layers = chosen("layer", args.layer, run.config.model.layers)
    inspection = jaxgpt.inspect(run, args.prompt)
    heads = chosen("head", args.head, inspection.attention.shape[1])
    if inspection.dropped:
        log.warning(
            "The context holds only the last %d tokens of the prompt.", len(inspection.tokens)
        )
    if args.picture:
        from jaxgpt.reports.attention import save_attention

        save_attention(inspection, args.picture, layers, heads)
        log.info("Drew %s.", args.picture)
    if not args.json:
        return Output({}, show(inspection, args.top, layers, heads))
    fields = {
        "tokens": inspection.tokens,
        "ids": inspection.ids.tolist(),
        "dropped": inspection.dropped,
        "loss": inspection.loss.tolist(),
        "next": [candidate._asdict() for candidate in inspection.next(args.top)],
        "attention": inspection.attention[layers][:, heads].tolist(),
    }
    return Output(fields, "")


def chosen(kind: str, index: int | None, count: int) -> list[int]:
    if index is not None and not 0 <= index < count:
        remedy = f"give 0 to {count - 1}" if count else "its block has no attention"
        raise UserError(f"this model has no {kind} {index}; {remedy}")
    return list(range(count)) if index is None else [index]


def show(inspection: "Inspection", top: int, layers: list[int], heads: list[int]) -> str:
    tokens, _, probabilities = zip(*inspection.next(top), strict=True)
    losses = [None, *inspection.loss[1:].tolist()]
    lines = ["Likeliest next tokens"]
    for name, p in zip(column(tokens), probabilities, strict=True):
        lines.append(f"{name}{p:7.2%}  {'█' * round(BAR * p)}")
    lines += ["", "Loss of each token, in nats"]
    for name, loss in zip(column(inspection.tokens), losses, strict=True):
        lines.append(f"{name}{number(loss):>7}  {'█' * round(min(BAR, 3 * (loss or 0)))}")
    if not heads:
        lines += ["", "This model's block has no attention to show."]
        return "\n".join(line.rstrip() for line in lines)
    key = ", ".join(f"{s} over {edge:.0%}" for s, edge in zip(SHADES[1:], SHADE_EDGES, strict=True))
    lines += ["", f"Attention: what each token (row) takes from each token (column); {key}"]
    if len(inspection.tokens) > MAX_MAPPED:
        lines.append(f"These are the last {MAX_MAPPED} tokens; --picture and --json have all.")
    for layer in layers:
        lines += maps(inspection, layer, heads)
    return "\n".join(line.rstrip() for line in lines)


def maps(inspection: "Inspection", layer: int, heads: list[int]) -> list[str]:
    """A layer's heads, side by side as far as the terminal allows."""
    names = column(inspection.tokens[-MAX_MAPPED:])
    T, margin = len(names), display_width(names[0])
    titles = {head: f"layer {layer} head {head}" for head in heads}
    width = max(T, *map(len, titles.values())) + 2
    across = max(1, (shutil.get_terminal_size().columns - margin) // width)
    lines = []
    for band in range(math.ceil(len(heads) / across)):
        shown = heads[band * across : (band + 1) * across]
        lines += ["", " " * margin + "".join(titles[head].ljust(width) for head in shown)]
        for t, name in enumerate(names):
            rows = inspection.attention[layer, shown, t - T, -T:][:, : t + 1].tolist()
            lines.append(name + "".join("".join(map(shade, row)).ljust(width) for row in rows))
    return lines


def shade(weight: float) -> str:
    return SHADES[sum(weight > edge for edge in SHADE_EDGES)]


def column(tokens: Sequence[str]) -> list[str]:
    """Labels that all take the same room in a terminal."""
    from jaxgpt.runs.inspection import label

    names = list(map(label, tokens))
    width = max(map(display_width, names))
    return [f"  {padded(name, width)}  " for name in names]


COMMANDS = {"inspect": (inspect_flags, inspect)}
