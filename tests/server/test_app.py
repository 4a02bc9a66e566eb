import contextlib
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import chex
import httpx
import pytest

import jaxgpt
from jaxgpt.server import app

JSON = {"Content-Type": "application/json"}


def test_acknowledged_steps_survive_a_kill(launch, names):
    process, client = launch()
    client.post("/load", json={"text": names, "preset": "microgpt"}).raise_for_status()
    assert client.post("/train", json={"steps": 100}).json()["step"] == 100
    process.kill()
    process.wait()
    _, client = launch()
    assert client.get("/status").json()["step"] == 100
    assert client.post("/train", json={"steps": 900}).json()["step"] == 1000
    served = jaxgpt.load("run")
    unbroken = jaxgpt.train(served.config, "unbroken")
    chex.assert_trees_all_equal(served.params, unbroken.params)


def test_a_client_that_sends_too_much_hears_why(launch):
    _, client = launch()
    connection = HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)
    connection.request("POST", "/load", bytes(50_000_000), {"Connection": "close"})
    with connection.getresponse() as response:
        assert response.status == 413 and b"8 MiB" in response.read()


def test_ctrl_c_saves_a_long_request_and_stops(launch):
    jaxgpt.train(jaxgpt.preset("microgpt", {"train.steps": 10**7}), "run", stop_at=0)
    process, client = launch()
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(client.post, "/train", json={"steps": 100_000})
        while not (drawn := client.get("/curve").json()["train"]) and not training.done():
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
    assert training.result().status_code == 409
    errors = process.communicate(timeout=60)[1].decode()
    assert process.returncode == 130
    assert "jaxgpt serve" in errors and "Traceback" not in errors
    assert drawn[-1][0] <= jaxgpt.load("run").step < 100_000


def test_ctrl_c_answers_open_requests_without_a_traceback(launch):
    process, client = launch()
    late, stalled = (HTTPConnection(client.base_url.host, client.base_url.port) for _ in range(2))
    body = b'{"steps": 1}'
    for connection in (late, stalled):
        connection.request("POST", "/train", b"", {"Content-Length": len(body)} | JSON)
    client.get("/status").raise_for_status()
    process.send_signal(signal.SIGINT)
    with pytest.raises(httpx.TransportError):  # Wait until it takes no new requests.
        for _ in range(3000):
            client.get("/status")
            time.sleep(0.01)
    late.send(body)
    for connection in (late, stalled):
        with contextlib.closing(connection), connection.getresponse() as response:
            assert response.status == 409 and b"was stopped" in response.read()
    assert "Traceback" not in process.communicate(timeout=60)[1].decode()


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "lab.example"])
def test_other_addresses_need_a_token(cli, monkeypatch, host):
    def listen(host, port):  # In place of a socket.
        raise jaxgpt.UserError("would listen")

    monkeypatch.setattr(app, "listen", listen)
    monkeypatch.setenv("JAXGPT_TOKEN", "")
    assert "needs a token" in cli("serve", "run", "--host", host).err
    assert "would listen" in cli("serve", "run", "--host", host, "--token", "sesame").err
    monkeypatch.setenv("JAXGPT_TOKEN", "sesame")
    assert "would listen" in cli("serve", "run", "--host", host).err


def test_mistakes_at_the_start_get_one_line(cli, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in cli("serve", "run", "--port", taken.getsockname()[1]).err
    assert "no port 70000" in cli("serve", "run", "--port", 70000).err
    assert "ASCII" in cli("serve", "run", "--token", "sésame").err
    assert not Path("run").exists()
    Path("notes.txt").write_text("mine")
    assert "is not a run" in cli("serve", ".", "--port", 0).err
    assert "notes.txt" in cli("serve", "notes.txt", "--port", 0).err
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert '".[serve]"' in cli("serve", "run").err
