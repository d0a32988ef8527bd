"""Opens what a request names: a path, or a file:, data: or http(s): URL."""

import concurrent.futures
import io
import os
import re
import threading
import time
import urllib.parse
import urllib.request
from pathlib import Path
from typing import IO

from prelayer._checks import show
from prelayer._files import check_size
from prelayer._version import __version__

MAX_FETCH_BYTES, MAX_FETCH_SECONDS = 2**28, 60.0


def local_path(folder: Path, name: str) -> Path:
    """A ~ is the home folder, unless a file of that very name lies in `folder`."""
    return folder / (name if os.path.lexists(folder / name) else os.path.expanduser(name))


def open_source(url: str, folder: Path, max_bytes: int, allows_remote: bool) -> IO[bytes]:
    scheme = found[1].lower() if (found := re.match(r"(?i)(data|file|[a-z][a-z0-9+]*(?=://)):", url)) else ""
    if scheme in ("http", "https"):
        if not allows_remote:
            raise ValueError("it is remote, which needs --allow-remote-media")
        return io.BytesIO(_fetch(url))
    if scheme == "data":
        with urllib.request.DataHandler().data_open(urllib.request.Request(url)) as response:
            return io.BytesIO(response.read())
    if scheme == "file":
        parts = urllib.parse.urlsplit(url)
        if parts.netloc not in ("", "localhost"):
            raise ValueError(f"it names the host {show(parts.netloc)}; an absolute path begins with file:///")
        url = urllib.parse.unquote(parts.path)
    elif scheme:
        raise ValueError(f"its scheme is {scheme}, and only file, data, http and https are read")
    path = local_path(folder, url)
    check_size(path.stat().st_size, max_bytes, "it")
    if not path.is_file():  # a pipe could keep a worker waiting for ever
        raise ValueError("it is a folder, a pipe or a device, not a file")
    return path.open("rb")


def _fetch(url: str) -> bytes:
    """A socket's time limit holds for each read, so a thread of its own bounds the whole."""
    outcome: concurrent.futures.Future[bytes] = concurrent.futures.Future()

    def fetch() -> None:
        try:
            outcome.set_result(_download(url, time.monotonic() + MAX_FETCH_SECONDS))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=fetch, name="prelayer-fetch", daemon=True).start()
    try:
        return outcome.result(MAX_FETCH_SECONDS)
    except (TimeoutError, concurrent.futures.TimeoutError):
        raise ValueError(f"fetching it takes more than the limit of {MAX_FETCH_SECONDS:g} seconds") from None


def _download(url: str, deadline: float) -> bytes:
    request = urllib.request.Request(url, headers={"User-Agent": f"prelayer/{__version__}"})
    with urllib.request.urlopen(request, timeout=MAX_FETCH_SECONDS) as response:
        check_size(expected := int(response.headers.get("Content-Length", 0)), MAX_FETCH_BYTES, "it")
        data = bytearray()
        while part := response.read1(2**20):
            data += part
            check_size(len(data), MAX_FETCH_BYTES, "it")
            if time.monotonic() > deadline:
                raise TimeoutError
    if len(data) < expected:
        raise ValueError(f"the server sent {len(data)} of its {expected} bytes")
    return bytes(data)
