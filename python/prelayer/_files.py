"""Reads files within limits, and JSON as people save it: UTF-8, 16 or 32, with or without a byte-order mark."""

import json
import os
import re
import stat
import sys
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from prelayer._checks import show

MAX_JSON_BYTES = 32 * 2**20
MAX_DEPTH = 64

# What people write that JSON does not allow, by how the text goes on where the parser stopped.
_SLIPS = {
    r"//|/\*|#": "JSON has no comments",
    r"```": "remove the Markdown fence",
    r"['\u2018\u2019\u201c\u201d]": "strings take straight double quotes",
    r"(True|False|None)\b": "write true, false or null",
    r",\s*[\]}]": "remove the trailing comma",
    r"\Z": "the text ends too early",
}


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
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(f"{path}, line {line}: not valid {encoding} text; save the file as UTF-8") from None


def parse_object(text: str, source: str) -> dict[str, Any]:
    """The JSON object in `text`. Errors start with `source`."""
    text = text.lstrip("\ufeff")  # files joined end to end have a mark at each seam
    if not text.strip():
        raise ValueError(f"{source}: empty, expected a JSON object")
    too_deep = f"{source} is nested more than {MAX_DEPTH} levels deep"
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        raise ValueError(
            f"{source}: not valid JSON ({error.msg} at {line}column {error.colno}){_hint(error)}"
        ) from None
    except RecursionError:
        raise ValueError(too_deep) from None
    except ValueError:
        raise ValueError(f"{source}: has a number of over {sys.get_int_max_str_digits()} digits") from None
    if not isinstance(value, dict):
        raise ValueError(f"{source}: expected a JSON object, got {type(value).__name__}")
    if text.count("[") + text.count("{") > MAX_DEPTH and _is_too_deep(value):
        raise ValueError(too_deep)
    return value


def read_object(path: Path, *, may_wait: bool = False) -> dict[str, Any]:
    return parse_object(read_text(path, may_wait=may_wait), str(path))


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        children = (child for item in level for child in (item.values() if type(item) is dict else item))
        level = [child for child in children if type(child) in (dict, list)]
    return bool(level)


def without_point(value: Any) -> Any:
    """JSON has one kind of number, and some writers spell 4096 as 4096.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def misspelt(word: str | None, known: Iterable[str]) -> str | None:
    """The known word that `word` differs from only in case, character width, outer spaces or a final period."""
    if word is None or word in (known := list(known)):
        return None
    bare = unicodedata.normalize("NFKC", word).strip().rstrip(".").casefold()
    return next((name for name in known if name.casefold() == bare), None)


def _hint(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if before.endswith(",") and rest.startswith(("]", "}")):  # Python before 3.13 stops after a trailing comma
        rest = "," + rest
    return next((f"; {hint}" for pattern, hint in _SLIPS.items() if re.match(pattern, rest)), "")
