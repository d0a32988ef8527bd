"""Reads text and JSON as people save them: UTF-8, 16 or 32, with or without a byte-order mark."""

import json
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

# What people write that JSON does not allow, by how the text goes on where the parser stopped.
_SLIPS = {
    r"//|/\*|#": "JSON has no comments",
    r"```": "remove the Markdown fence",
    r"['\u2018\u2019\u201c\u201d]": "strings take straight double quotes",
    r"(True|False|None)\b": "write true, false or null",
    r",\s*[\]}]": "remove the trailing comma",
    r"\Z": "the text ends too early",
}


def read_text(path: Path) -> str:
    data = path.read_bytes()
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
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        raise ValueError(
            f"{source}: not valid JSON ({error.msg} at {line}column {error.colno}){_hint(error)}"
        ) from None
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{source}: not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise ValueError(f"{source}: expected a JSON object, got {type(value).__name__}")
    return value


def read_object(path: Path) -> dict[str, Any]:
    return parse_object(read_text(path), str(path))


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
