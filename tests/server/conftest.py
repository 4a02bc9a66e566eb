import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from fastapi.testclient import TestClient

from jaxgpt.data.reading import BUNDLED_NAMES
from jaxgpt.server.routes import create_app
from jaxgpt.server.service import Service


@pytest.fixture(scope="session")
def names():
    """A list with all 26 letters, so that its model is microgpt's."""
    return "\n".join(BUNDLED_NAMES.read_text().split()[::50])


@pytest.fixture
def connect():
    """A client of a server in this process, which has no socket."""
    with ThreadPoolExecutor(1) as writer:

        def connect(path="run", token=None):
            app = create_app(Service(path), writer, token)
            return TestClient(app, base_url="http://127.0.0.1:8000")

        yield connect


@pytest.fixture
def launch():
    """Start `jaxgpt serve` on a free loopback port. Gives the process and a client."""
    started = []
    # A shell's background job ignores Ctrl-C, and the server would inherit that.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)

    def launch(*flags):
        command = [sys.executable, "-m", "jaxgpt", "serve", "run", "--port=0", "--json", *flags]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        line = process.stdout.readline()
        assert line, process.communicate()[1].decode()
        client = httpx.Client(base_url=json.loads(line)["url"], timeout=120, trust_env=False)
        started.append((process, client))
        return process, client

    yield launch
    signal.signal(signal.SIGINT, inherited)
    for process, client in started:
        client.close()
        with process:
            process.kill()
