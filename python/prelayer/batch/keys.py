"""An answer's key says what it was made from, so that a later run can tell whether it still holds."""

import hashlib
import json
import os
import re
from typing import NamedTuple

from blake3 import blake3

from prelayer.batch.settings import Settings

VERSION = 2
BATCH_ID = "batch_req_"
STARTS = (b'{"key": "', f'{{"id": "{BATCH_ID}'.encode())  # of a line of answers, up to its key

FORMAT_1 = re.compile(r"([0-9]{1,9})-([0-9a-f]{16})")  # a line's number, and `format_1_digest`
FORMAT_1_LENGTH = 32  # its default

_KEY = re.compile(f"v{VERSION}" + r"-([0-9a-f]*)" * 6 + r"-([0-9]{1,10})")


class Key(NamedTuple):
    """A digest stands for content. A stamp stands for files' sizes and times: while it holds, they are not read."""

    request: str  # its fields, and how many equal requests come before it
    source: str = ""  # where the requests lie
    model: str = ""  # its files, and the settings that bear on every answer
    model_stamp: str = ""
    content: str = ""  # the request's media, embeddings and adapter; empty if they were not known
    content_stamp: str = ""
    max_tokens: int = 0  # 0 is the model's default

    def __str__(self) -> str:
        return "-".join([f"v{VERSION}", *map(str, self)])

    @classmethod
    def parse(cls, text: str) -> "Key | None":
        found = _KEY.fullmatch(text)
        return cls._make([*found.groups()[:-1], int(found[7])]) if found else None


def digest_of(value: object, num_bytes: int = 6) -> str:
    """Of what JSON holds, and bytes. The order of keys counts, as it does in a schema."""
    text = json.dumps(value, default=lambda data: blake3(data).hexdigest())
    return blake3(text.encode()).hexdigest(num_bytes)


def format_1_digest(settings: Settings, max_new_tokens: int, text: str) -> str:
    model = os.path.realpath(settings.model) if os.path.isdir(settings.model) else settings.model
    settled = json.dumps([model, settings.dtype, max_new_tokens, settings.ignore_eos, settings.seed, text.strip()])
    return hashlib.sha256(settled.encode()).hexdigest()[:16]
