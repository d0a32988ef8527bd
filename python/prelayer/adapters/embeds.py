"""Prompt embeddings that a client sends."""

import os
from pathlib import Path

from torch import Tensor

from prelayer._checks import show
from prelayer._files import check_size, read_bytes
from prelayer.adapters.tensor_files import checked_file_rows, read_safetensors

MAX_BYTES = 2**34


def load_embeds(path_or_bytes: str | os.PathLike[str] | bytes | bytearray | memoryview) -> Tensor:
    """[n, hidden] from a safetensors file or its bytes. A pickle is never opened.

    The file holds one tensor, or several of which one is named "prompt_embeds". [1, n, hidden] is taken too.
    """
    if isinstance(path_or_bytes, bytes | bytearray | memoryview):
        source, data = "the embeddings data", path_or_bytes
        check_size(memoryview(data).nbytes, MAX_BYTES, source)
    elif isinstance(path_or_bytes, str | os.PathLike):
        source, data = os.fspath(path_or_bytes), read_bytes(Path(path_or_bytes), MAX_BYTES)
    else:
        raise TypeError(f"path_or_bytes must be a path or bytes, got {show(path_or_bytes)}")
    tensors = read_safetensors(bytes(data), source)
    if len(tensors) != 1 and "prompt_embeds" not in tensors:
        raise ValueError(f"{source} must hold one tensor, or one named 'prompt_embeds', got {show(sorted(tensors))}")
    rows = tensors.get("prompt_embeds", next(iter(tensors.values())))
    return checked_file_rows(rows[0] if rows.dim() == 3 and len(rows) == 1 else rows, source)
