"""The commands `report` and `scaling`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jaxgpt
from jaxgpt.cli.output import Output, table
from jaxgpt.errors import UserError

if TYPE_CHECKING:
    from jaxgpt.studies.scaling import ScalingLaw


def report_flags(parser: ArgumentParser) -> None:
    parser.add_argument("directories", nargs="+", metavar="DIR", help="a study, or runs to overlay")
    parser.add_argument(
        "--out",
        metavar="PATH",
        help="an .html file or a folder; else the one DIR, or the current folder for several",
    )
    parser.add_argument(
        "--against",
        choices=["steps", "tokens", "flops", "seconds"],
        help="the curves' axis; else steps, or tokens where batches differ",
    )
    parser.add_argument("--pdf", action="store_true", help="save the figures as PDF besides SVG")
    parser.add_argument("--tensorboard", metavar="LOGDIR", help="also write event files there")


def report(args: Namespace) -> Output:
    """Draw a study or some runs on one page"""
    path = jaxgpt.report(
        *args.directories,
        out=args.out,
        against=args.against,
        pdf=args.pdf,
        tensorboard=args.tensorboard,
    )
    return Output({"path": str(path)}, str(path))


def scaling_flags(parser: ArgumentParser) -> None:
    parser.add_argument("study", metavar="DIR", help="a finished sweep over sizes and budgets")
    parser.add_argument(
        "--flops",
        type=float,
        action="append",
        metavar="X",
        help="predict a run of this budget; repeatable; else four times the largest",
    )


def scaling(args: Namespace) -> Output:
    """Fit a sweep's loss against compute, and predict a larger run"""
    if not (laws := jaxgpt.scaling_laws(args.study)):
        raise UserError(
            f"{args.study} has no scaling law; that takes a sweep by loss, on one validation "
            "text, over sizes and three or more budgets, such as values of train.flops"
        )
    return described(laws, args.flops or [None])


def described(laws: Sequence["ScalingLaw"], ahead: Sequence[float | None] = (None,)) -> Output:
    from jaxgpt.reports.laws import HEADER, budget_rows, forecast, formula, remarks

    fields, texts = [], []
    for law in laws:
        predictions = [law.predict(flops) for flops in ahead]
        budgets = [{"flops": b.flops, "best": b.best, "edge": b.edge or None} for b in law.budgets]
        figures = {k: getattr(law, k) for k in ("arm", "floor", "scale", "exponent", "largest")}
        fields.append(figures | {"budgets": budgets, "predictions": predictions})
        lines = [formula(law), *remarks(law), *map(forecast, predictions)]
        texts += [table(HEADER, budget_rows(law)), "\n".join(lines)]
    return Output({"scaling": fields}, "\n\n".join(texts))


COMMANDS = {"report": (report_flags, report), "scaling": (scaling_flags, scaling)}
