"""The HTTP service, as a client on loopback sees it: python experiments/benchmark/service.py

Compilations are counted from the server's own log, with the persistent cache off.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from importlib.resources import files
from pathlib import Path
from typing import Any

NAMES = {"count": 20}
CLIENTS = 16
PROMPT = "abcdefghijklmno"


class Client:
    """One connection, kept alive."""

    def __init__(self, address: str) -> None:
        self.connection = HTTPConnection(address, timeout=120)

    def post(self, path: str, body: dict[str, Any]) -> bytes:
        headers = {"Content-Type": "application/json"}
        self.connection.request("POST", path, json.dumps(body).encode(), headers)
        response = self.connection.getresponse()
        answer = response.read()
        if response.status != 200:
            raise RuntimeError(f"{path} answered {response.status}: {answer.decode()}")
        return answer

    def milliseconds(self, seed: int) -> float:
        began = time.perf_counter()
        self.post("/sample", NAMES | {"seed": seed})
        return 1000 * (time.perf_counter() - began)


@contextlib.contextmanager
def server(folder: Path) -> Iterator[tuple[str, Path]]:
    """The address of a server on a new run, and its log."""
    command = [sys.executable, "-m", "jaxgpt", "serve", str(folder / "run"), "--port=0", "--json"]
    env = os.environ | {"JAX_LOG_COMPILES": "1", "JAX_ENABLE_COMPILATION_CACHE": "0"}
    log = folder / "server.log"
    with (
        log.open("w") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=env) as process,
    ):
        try:
            if not (line := process.stdout.readline()):
                raise RuntimeError(log.read_text())
            yield json.loads(line)["url"].removeprefix("http://"), log
        finally:
            process.kill()


def compilations(client: Client, log: Path, bodies: Iterable[dict[str, Any]]) -> int:
    before = log.read_text().count("Finished XLA compilation")
    for body in bodies:
        client.post("/sample", body)
    return log.read_text().count("Finished XLA compilation") - before


def crowd(address: str, requests: int) -> dict[str, Any]:
    """Many clients at once. An answer counts as an error unless it equals a lone client's."""
    bodies = [NAMES | {"seed": seed} for seed in range(requests)]
    alone = Client(address)
    expected = [alone.post("/sample", body) for body in bodies]

    def errors(_: int) -> int:
        client, right = Client(address), 0
        for body, answer in zip(bodies, expected, strict=True):
            with contextlib.suppress(Exception):
                right += client.post("/sample", body) == answer
        return requests - right

    began = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        wrong = sum(pool.map(errors, range(CLIENTS)))
    return {
        "clients": CLIENTS,
        "requests": CLIENTS * requests,
        "errors": wrong,
        "requests_per_second": CLIENTS * requests / (time.perf_counter() - began),
    }


def measure(repeats: int = 300) -> dict[str, Any]:
    """microgpt, trained through the service on the bundled names."""
    text = (files("jaxgpt.data") / "names.txt").read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder, server(Path(folder)) as (address, log):
        client = Client(address)
        client.post("/load", {"text": text, "preset": "microgpt"})
        client.post("/train", {"steps": 1000})
        first = compilations(client, log, [NAMES, NAMES | {"prompt": PROMPT}])
        if not first:
            raise RuntimeError("the server's log shows no compilation, so none can be counted")
        times = [client.milliseconds(seed) for seed in range(repeats)]
        prompts = [NAMES | {"prompt": PROMPT[:length]} for length in range(1, len(PROMPT))]
        counts = [{"count": count} for count in range(1, 101)]
        return {
            "sample_ms_median": statistics.median(times),
            "sample_ms_p95": statistics.quantiles(times, n=20)[-1],
            "warm_up_compilations": first,
            "new_prompt_lengths": len(prompts),
            "prompt_length_compilations": compilations(client, log, prompts),
            "new_counts": len(counts),
            "count_compilations": compilations(client, log, counts),
            **crowd(address, max(1, repeats // 6)),
        }


if __name__ == "__main__":
    print(json.dumps(measure(), indent=1))
