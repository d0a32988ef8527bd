"""Looks through a torch.save file before torch loads it.

weights_only=True runs no code, but still lets a few bytes ask for any amount of memory: by compression, or by
calling `bytearray` or a tensor type with a size.
"""

import io
import pickletools
import re
import zipfile
from collections.abc import Iterator

from prelayer._checks import show

MAX_INDEX_BYTES = 2**20  # of all but the tensors' values

_NEEDED = re.compile(r"collections OrderedDict|torch\._utils _rebuild_(tensor(_v\d)?|parameter)|torch [A-Z]\w+Storage")
_DTYPE = re.compile(r"torch float8_\w+|torch\.storage UntypedStorage")
_LEGACY_PICKLES = 5  # a magic number, a version, the system, the content, and its storages' names


def find_excess(data: bytes, max_bytes: int) -> str | None:
    """What the file has that a dict of dense tensors has no need of. A damaged file may raise anything."""
    if data.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = archive.infolist()
            if (size := sum(member.file_size for member in members)) > max_bytes:
                return f"unpacks to {size} bytes, over the limit of {max_bytes}"
            names = [name for member in members for name in _names_in_member(archive, member)]
    else:
        names = list(_names(data[: MAX_INDEX_BYTES + 1], _LEGACY_PICKLES))
    foreign = next((name for name in names if not (_NEEDED.fullmatch(name) or _DTYPE.fullmatch(name))), None)
    if foreign is None:
        return None
    return f"must hold dense tensors only, under weights_only=True, but calls for {show(foreign.replace(' ', '.'))}"


def _names_in_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[str]:
    if member.filename.lower().endswith(".pkl"):
        with archive.open(member) as file:
            yield from _names(file.read(MAX_INDEX_BYTES + 1), 1)


def _names(data: bytes, num_pickles: int) -> Iterator[str]:
    file = io.BytesIO(data)
    try:
        for _ in range(num_pickles):
            yield from (str(name) for code, name, _ in pickletools.genops(file) if code.name == "GLOBAL")
    except ValueError:
        if file.tell() > MAX_INDEX_BYTES:
            raise ValueError(f"its index is over the limit of {MAX_INDEX_BYTES} bytes") from None
        raise
