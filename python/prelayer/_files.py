"""Reads files within limits, and JSON as people save it: UTF-8, 16 or 32, with or without a byte-order mark."""

import json
import os
import stat
from pathlib import Path
from typing import Any

from prelayer._checks import show

MAX_JSON_BYTES = 32 * 2**20


def checked_status(path: Path, *, may_wait: bool = False) -> os.stat_result:
    """`may_wait` admits pipes and devices. It is for a file that the user names, not one that a file or folder does."""
    if any(char == "\0" or "\ud800" <= char < "\udc80" for char in str(path)):
        raise ValueError(f"{show(str(path))} cannot be the name of a file")
    status = path.stat()
    if not (may_wait or stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        raise ValueError(f"{path} is a pipe or a device, not a file")
    return status


def read_bytes(path: Path, limit: int, *, may_wait: bool = False) -> bytes:
    status = checked_status(path, may_wait=may_wait)
    parts, size = [], 0
    with path.open("rb") as file:
        while max(size, status.st_size) <= limit and (part := file.read(max(status.st_size - size, 2**20))):
            parts.append(part)
            size += len(part)
    check_size(max(size, status.st_size), limit, path)
    return b"".join(parts)


def check_size(size: int, limit: int, source: Path | str) -> None:
    if size > limit:
        raise ValueError(f"{source} is larger than the limit of {limit // 2**20} MiB")


def read_text(path: Path, limit: int = MAX_JSON_BYTES, *, may_wait: bool = False) -> str:
    data = read_bytes(path, limit, may_wait=may_wait)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: {error}; save the file as UTF-8") from None


def parse_object(text: str, source: str) -> dict[str, Any]:
    """The JSON object in `text`. Errors start with `source`."""
    try:
        value = json.loads(text.lstrip("\ufeff"))  # files joined end to end have a mark at each seam
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{source}: not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{source}: expected a JSON object, got {type(value).__name__}")
    return value


def read_object(path: Path, *, may_wait: bool = False) -> dict[str, Any]:
    return parse_object(read_text(path, may_wait=may_wait), str(path))


def without_point(value: Any) -> Any:
    """JSON has one kind of number, and some writers spell 4096 as 4096.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
