"""The command `report`."""

from argparse import ArgumentParser, Namespace

import jaxgpt
from jaxgpt.cli.output import Output


def report_flags(parser: ArgumentParser) -> None:
    parser.add_argument("directories", nargs="+", metavar="DIR", help="a study, or runs to overlay")
    parser.add_argument(
        "--out",
        metavar="PATH",
        help="an .html file or a folder; else the one DIR, or the current folder for several",
    )
    parser.add_argument("--pdf", action="store_true", help="save the figures as PDF besides SVG")
    parser.add_argument("--tensorboard", metavar="LOGDIR", help="also write event files there")


def report(args: Namespace) -> Output:
    """Draw a study or some runs on one page"""
    path = jaxgpt.report(
        *args.directories, out=args.out, pdf=args.pdf, tensorboard=args.tensorboard
    )
    return Output({"path": str(path)}, str(path))


COMMANDS = {"report": (report_flags, report)}
