"""Reads text and JSON as people save them: UTF-8, 16 or 32, with or without a byte-order mark."""

import json
from pathlib import Path
from typing import Any


def read_text(path: Path) -> str:
    data = path.read_bytes()
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: not valid {encoding} text; save the file as UTF-8") from None


def parse_object(text: str, source: str) -> dict[str, Any]:
    """The JSON object in `text`. Errors start with `source`."""
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        raise ValueError(f"{source}: not valid JSON ({error.msg} at {line}column {error.colno})") from None
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{source}: not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise ValueError(f"{source}: expected a JSON object, got {type(value).__name__}")
    return value


def read_object(path: Path) -> dict[str, Any]:
    return parse_object(read_text(path), str(path))
