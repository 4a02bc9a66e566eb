"""Serving a run: HTTP in a thread, and training in the caller's, which handles Ctrl-C."""

import functools
import logging
import queue
import re
import signal
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any, NoReturn

from jaxgpt.errors import UserError, require
from jaxgpt.server.service import STOPPED, Conflict, Service
from jaxgpt.storage.signals import Interrupted

log = logging.getLogger("jaxgpt")

GRACE_SECONDS = 2


class Jobs(Executor):
    """Runs what any thread submits, in order, in the thread that calls `work`."""

    def __init__(self) -> None:
        self.waiting: queue.SimpleQueue[tuple[Future, Callable[[], Any]]] = queue.SimpleQueue()

    def submit(self, function: Callable[..., Any], /, *args: Any, **options: Any) -> Future:
        future: Future = Future()
        self.waiting.put((future, functools.partial(function, *args, **options)))
        return future

    def work(self) -> NoReturn:
        while True:
            try:
                # A signal that lands in another thread is handled only when this one wakes.
                future, job = self.waiting.get(timeout=0.2)
            except queue.Empty:
                continue
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)
            except KeyboardInterrupt:
                future.set_exception(Conflict(STOPPED))
                raise

    def turn_away(self) -> None:
        for _ in range(self.waiting.qsize()):
            self.waiting.get()[0].set_exception(Conflict(STOPPED))


def serve(
    run: str | Path,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    ready: Callable[[str], None] | None = None,
) -> NoReturn:
    """Serve a new or existing run directory until interrupted.

    Any `host` but loopback needs a `token`. `ready` gets the URL, with the port that 0 has taken.
    """
    uvicorn = require("uvicorn", "serve")
    require("fastapi_offline", "serve")
    from jaxgpt.server.routes import create_app

    check_address(host, port, token)
    with listen(host, port) as listener:
        service, jobs = Service(run), Jobs()
        config = uvicorn.Config(
            create_app(service, jobs, token),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        thread.start()
        try:
            log.info("Serving %s at %s (API: %s/docs). Ctrl-C stops it.", run, url, url)
            if ready:
                ready(url)
            jobs.work()
        except KeyboardInterrupt as stop:
            message = f"Stopped. To go on: jaxgpt serve {service.home}"
            raise Interrupted(message, getattr(stop, "number", signal.SIGINT)) from None
        finally:
            server.should_exit = True
            while thread.is_alive():  # Requests that were under way may still bring jobs.
                jobs.turn_away()
                thread.join(0.05)


def check_address(host: str, port: int, token: str | None) -> None:
    from jaxgpt.server.guard import is_loopback

    if not 0 <= port < 2**16:
        raise UserError(f"there is no port {port}; give 1 to 65535, or 0 for any free one")
    if token and not re.fullmatch(r"[!-~]+", token):
        raise UserError("the token would not fit in a header; use ASCII without spaces")
    if not token and not is_loopback(host):
        raise UserError(
            f"other machines could reach {host or 'every address'}, so it needs a token; set "
            "JAXGPT_TOKEN or --token to a long secret"
        )


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise UserError(
            f"cannot listen on {host} port {port}: {reason}; choose another --port or --host"
        ) from None
    # Connections inherit this. Without it, each answer's body waits for the client's delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
