"""Running a command as one of several processes."""

import logging
import os
import sys
from argparse import ArgumentParser, Namespace

import jaxgpt
from jaxgpt.errors import UserError


def add_host_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    group.add_argument("--processes", type=int, metavar="N", help="else from Slurm or the TPU pod")
    group.add_argument("--process-id", type=int, metavar="I", help="from 0; else found likewise")


def join(args: Namespace) -> None:
    """Connect if the flags ask for it. Only process 0 then prints results and notes."""
    if "coordinator" not in args:
        return
    if not args.coordinator:
        if args.processes is not None or args.process_id is not None:
            raise UserError("several processes need --coordinator HOST:PORT")
        return
    from jaxgpt.accel.hosts import is_leader

    # Gloo writes to descriptor 1, where the result must stand alone.
    results = os.dup(1)
    os.dup2(2, 1)
    jaxgpt.connect(args.coordinator, args.processes, args.process_id)
    sys.stdout = open(results if is_leader() else os.devnull, "w", encoding="utf-8")  # noqa: PTH123, SIM115
    if not is_leader():
        logging.getLogger("jaxgpt").setLevel(logging.ERROR)


def abandon_if(failed: bool) -> None:
    """An orderly exit would wait for peers that are waiting for us; a sudden one ends them too."""
    if failed and "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        os._exit(1)
