"""URLs, against a server of the test's own."""

import http.server
import threading
import zlib
from types import SimpleNamespace

import pytest

from jaxgpt.data.reading import read_text
from jaxgpt.errors import UserError


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    site = SimpleNamespace(text="anna\n", validator=None, status=200, missing=0, bodies=0)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            tag = f'"{zlib.crc32(site.text.encode())}"'
            same = self.headers["If-None-Match"] == tag
            self.send_response(304 if same else site.status)
            if site.validator == "ETag":
                self.send_header("ETag", tag)
            if site.validator == "Last-Modified":  # Here a later text has an earlier date.
                self.send_header("Last-Modified", self.date_time_string(1e6 - ord(site.text[0])))
            self.send_header("Content-Length", len(site.text) + site.missing)
            self.end_headers()
            if self.command == "GET" and not same:
                site.bodies += 1
                self.wfile.write(site.text.encode())

        do_HEAD = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as site.server:
        threading.Thread(target=site.server.serve_forever, args=[0.01], daemon=True).start()
        site.url = f"http://127.0.0.1:{site.server.server_port}/names.txt"
        site.read = lambda: read_text(site.url, "utf-8")
        yield site
        site.server.shutdown()


@pytest.mark.parametrize("validator", ["ETag", "Last-Modified", None])
def test_a_change_is_noticed(site, validator, caplog, tmp_path):
    site.validator = validator
    assert site.read() == site.read() == "anna\n"
    assert site.bodies == (1 if validator else 2) and not caplog.text
    site.text = "otto\n"
    assert site.read() == "otto\n" and "has changed" in caplog.text
    site.text = "ida\n"
    assert site.read() == "ida\n"
    assert {path.read_text() for path in tmp_path.rglob("previous-*")} == {"anna\n", "otto\n"}


@pytest.mark.parametrize("fault", [{"status": 404}, {"status": 503}, {"missing": 9}])
def test_a_failed_download_never_replaces_a_whole_one(site, fault, caplog, tmp_path):
    site.read()
    vars(site).update(fault, text="otto\n")
    assert site.read() == "anna\n" and "earlier copy" in caplog.text
    with pytest.raises(UserError, match="cannot download"):
        read_text(site.url + "?other", "utf-8")
    assert not list(tmp_path.rglob("*.partial"))


def test_offline_the_copy_is_used_with_a_note(site, caplog):
    site.read()
    site.server.shutdown()
    site.server.server_close()
    assert site.read() == "anna\n" and "earlier copy" in caplog.text


def test_a_command_downloads_once(site, cli):
    site.text = "anna\notto\nzoe\n"
    assert cli("train", site.url, "--stop-at", 0, "--sample.count", 0).status == 0
    assert site.bodies == 1
