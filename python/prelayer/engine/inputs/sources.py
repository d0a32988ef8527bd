"""Opens what a request names: a path, a file:, data: or http(s): URL, or an adapter."""

import dataclasses
import functools
import io
import os
import re
import signal
import time
import urllib.parse
import urllib.request
from pathlib import Path
from typing import IO, NoReturn

import httpx2

from prelayer._checks import show
from prelayer._files import check_size
from prelayer._version import __version__
from prelayer.adapters import folders
from prelayer.adapters.schema import PromptAdapterRequest
from prelayer.config.hub import is_hub_id

MAX_FETCH_BYTES, MAX_FETCH_SECONDS = 2**28, 60.0
RETRY_PAUSES = (0.5, 2.0)  # in seconds, unless the server asks for longer ones

_MAX_PAUSE, _CONNECT_SECONDS = 20, 15


def local_path(folder: Path, name: str) -> Path:
    """A ~ is the home folder, unless a file of that very name lies in `folder`."""
    return folder / (name if os.path.lexists(folder / name) else os.path.expanduser(name))


def is_remote(source: object) -> bool:
    return isinstance(source, str) and _scheme(source) in ("http", "https")


def is_inline(url: str) -> bool:
    return _scheme(url) == "data"


def path_of(url: str, folder: Path) -> Path:
    """Of a path or a file: URL. Raises ValueError for any other."""
    if (scheme := _scheme(url)) == "file":
        parts = urllib.parse.urlsplit(url)
        if parts.netloc not in ("", "localhost"):
            raise ValueError(f"it names the host {show(parts.netloc)}; an absolute path begins with file:///")
        url = urllib.parse.unquote(parts.path)
    elif scheme:
        raise ValueError(f"its scheme is {scheme}, and only file, data, http and https are read")
    return local_path(folder, url)


def split_page(url: str, folder: Path) -> tuple[str, int | None]:
    """Takes off a `#page=N`, unless that is part of a file's name."""
    name, mark, number = url.rpartition("#page=")
    if not mark or (not _scheme(url) and os.path.lexists(local_path(folder, url))):
        return url, None
    if not re.fullmatch("0*[1-9][0-9]{0,8}", number):
        raise ValueError(f"#page= must have a number from 1 on, got {show(number)}")
    return name, int(number)


def open_source(url: str, folder: Path, max_bytes: int, allows_remote: bool) -> IO[bytes]:
    if is_remote(url):
        if not allows_remote:
            raise ValueError("it is remote, which needs --allow-remote-media (in Python, allow_remote_media=True)")
        return io.BytesIO(_fetch(url))
    if is_inline(url):
        with urllib.request.DataHandler().data_open(urllib.request.Request(url)) as response:
            return io.BytesIO(response.read())
    path = path_of(url, folder)
    check_size(path.stat().st_size, max_bytes, "it")
    if not path.is_file():  # a pipe could keep a worker waiting for ever
        raise ValueError("it is a folder, a pipe or a device, not a file")
    return path.open("rb")


def adapter_location(folder: Path, name: str) -> str | Path:
    """`name` is a hub id, unless it could be a path from `folder`."""
    is_on_hub = is_hub_id(name) and not os.path.lexists(folder / name.partition("/")[0])
    return name if is_on_hub else local_path(folder, name)


def find_adapter(folder: Path, name: str, task_id: int | None) -> PromptAdapterRequest:
    """An adapter that is saved again gets another id."""
    if isinstance(source := adapter_location(folder, name), Path):
        source = Path(os.path.realpath(source))
    request = PromptAdapterRequest.from_path(source, 1, task_id)
    status = folders.find_adapter(source).weights().stat()
    identity = source, task_id, status.st_ino, status.st_size, status.st_ctime_ns
    return dataclasses.replace(request, prompt_adapter_id=hash(identity) % 2**62 + 1)


def _scheme(url: str) -> str:
    return found[1].lower() if (found := re.match(r"(?i)(data|file|[a-z][a-z0-9+]*(?=://)):", url)) else ""


class _TransientError(ValueError):
    def __init__(self, message: str, retry_after: str = "") -> None:
        super().__init__(message)
        self.pause = min(float(retry_after), _MAX_PAUSE) if retry_after.isdecimal() else 0


def _fetch(url: str) -> bytes:
    """In a worker's main thread. The client's own time limits hold for each read, so a timer bounds the whole."""

    def give_up(*_: object) -> NoReturn:
        raise ValueError(f"fetching it takes more than the limit of {MAX_FETCH_SECONDS:g} seconds")

    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, MAX_FETCH_SECONDS)
    try:
        for pause in RETRY_PAUSES:
            try:
                return _download(url)
            except _TransientError as error:
                time.sleep(max(pause, error.pause))
        return _download(url)
    except _TransientError as error:
        raise ValueError(f"{error}, at the last of {len(RETRY_PAUSES) + 1} tries") from error
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _download(url: str) -> bytes:
    try:
        with _client().stream("GET", url) as response:
            status = f"the server answers {response.status_code} {response.reason_phrase}"
            if response.is_server_error or response.status_code in (408, 429):
                raise _TransientError(status, response.headers.get("Retry-After", ""))
            if not response.is_success:
                raise ValueError(status)
            check_size(int(response.headers.get("Content-Length", 0)), MAX_FETCH_BYTES, "it")
            data = io.BytesIO()
            for part in response.iter_bytes():
                check_size(data.tell() + len(part), MAX_FETCH_BYTES, "it")
                data.write(part)
            return data.getvalue()
    except httpx2.TransportError as error:
        raise _TransientError(str(error) or type(error).__name__) from error


@functools.cache
def _client() -> httpx2.Client:
    timeout = httpx2.Timeout(None, connect=_CONNECT_SECONDS)
    return httpx2.Client(headers={"User-Agent": f"prelayer/{__version__}"}, timeout=timeout, follow_redirects=True)
