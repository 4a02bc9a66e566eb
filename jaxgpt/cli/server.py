"""The command `serve`."""

import gc
import json
import os
from argparse import ArgumentParser, Namespace

import jaxgpt
from jaxgpt.cli.output import Output


def serve_flags(parser: ArgumentParser) -> None:
    parser.add_argument("run", help="a run directory, new or existing")
    parser.add_argument("--port", type=int, default=8000, metavar="N", help="0 takes a free one")
    parser.add_argument(
        "--host", default="127.0.0.1", metavar="ADDRESS", help="all but loopback need a token"
    )
    parser.add_argument("--token", help="a secret that requests must carry; else $JAXGPT_TOKEN")


def serve(args: Namespace) -> Output:
    """Load, train and sample over HTTP, and on a web page"""

    def ready(url: str) -> None:
        # Other commands end before their garbage matters, so the entry point hardly collects it.
        gc.freeze()
        gc.set_threshold(10_000)
        if args.json:
            print(json.dumps({"url": url, "run": args.run}), flush=True)

    token = args.token or os.environ.get("JAXGPT_TOKEN")
    return jaxgpt.serve(args.run, host=args.host, port=args.port, token=token, ready=ready)


COMMANDS = {"serve": (serve_flags, serve)}
