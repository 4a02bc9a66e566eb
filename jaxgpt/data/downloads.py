"""Copies of URLs in the user's cache folder, which are checked against their servers."""

import contextlib
import filecmp
import hashlib
import json
import logging
import uuid
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from jaxgpt.errors import UserError

log = logging.getLogger("jaxgpt")

TIMEOUT_SECONDS = 20
fetched: ContextVar[dict[str, Path]] = ContextVar("fetched")


@contextlib.contextmanager
def asking_once() -> Iterator[None]:
    """Within this, each URL is asked for once, so all of a command reads the same content."""
    token = fetched.set(fetched.get({}))
    try:
        yield
    finally:
        fetched.reset(token)


def download(url: str) -> Path:
    """The URL's present content, or the last whole copy if the server does not give it."""
    known = fetched.get({})
    if url not in known:
        path = None
        try:
            refresh(url, path := copy_of(url))
        except (OSError, ValueError) as error:  # Those of `requests` are among them.
            if path is None or not path.is_file():
                raise UserError(f"cannot download {url}: {error}") from None
            reason = getattr(getattr(error, "response", None), "status_code", type(error).__name__)
            log.warning("Cannot download %s (%s), so the earlier copy is used.", url, reason)
        known[url] = path
    return known[url]


def copy_of(url: str) -> Path:
    """The name keeps the URL's ending, which tells the format."""
    import platformdirs

    digest = hashlib.md5(url.encode(), usedforsecurity=False).hexdigest()
    name = PurePosixPath(urlsplit(url).path).name[-160:]
    return platformdirs.user_cache_path("jaxgpt") / "downloads" / f"{digest}-{name}"


def refresh(url: str, path: Path) -> None:
    import requests

    note = path.with_name(f"{path.name}.validators")
    saved: dict[str, str] = {}
    with contextlib.suppress(OSError, ValueError):  # A torn note only costs a download.
        stamp, headers = json.loads(note.read_bytes())
        saved = headers if stamp == stamp_of(path) else {}
    if "Last-Modified" in saved:
        # If-Modified-Since would miss a file that is replaced by an older one.
        head = requests.head(url, allow_redirects=True, timeout=TIMEOUT_SECONDS)
        if head.ok and validators(head.headers) == saved:
            return
    condition = {"If-None-Match": saved["ETag"]} if "ETag" in saved else {}
    with requests.get(url, headers=condition, stream=True, timeout=TIMEOUT_SECONDS) as response:
        if condition and response.status_code == 304:
            return
        if response.status_code != 200:
            raise requests.HTTPError(f"{response.status_code} {response.reason}", response=response)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with partial.open("wb") as file:
                file.writelines(response.iter_content(2**20))
            stamp = stamp_of(partial)
            if path.is_file() and not filecmp.cmp(path, partial, shallow=False):
                # Runs that trained on it have no other way to their splits.
                earlier = path.replace(
                    path.with_name(f"previous-{uuid.uuid4().hex[:8]}-{path.name}")
                )
                log.warning("%s has changed. Its earlier content is in %s.", url, earlier)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        note.write_text(json.dumps([stamp, validators(response.headers)]))


def stamp_of(path: Path) -> list[int]:
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns]


def validators(headers: Mapping[str, str]) -> dict[str, str]:
    """The headers that change whenever the content does, if the server sends any."""
    from email.utils import parsedate_to_datetime

    if "ETag" in headers:
        return {"ETag": headers["ETag"]}
    with contextlib.suppress(KeyError, ValueError, TypeError):
        now, modified = (parsedate_to_datetime(headers[key]) for key in ("Date", "Last-Modified"))
        if (now - modified).total_seconds() > 1:  # It could change again within its second.
            return {key: headers.get(key, "") for key in ("Last-Modified", "Content-Length")}
    return {}
