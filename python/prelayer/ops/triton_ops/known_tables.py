"""Refuses a table of another process, as torch_ext/known_tables.h does."""

import torch
from torch import Tensor

from prelayer.ops.backend import KNOWN_TABLES
from prelayer.ops.loading import STAMP


def require_ours(name: str, table: Tensor) -> None:
    if table.data_ptr() in KNOWN_TABLES or (table.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    if table[0, 4:6].view(torch.int64).item() != STAMP:
        raise ValueError(
            f"{name} was not made by a state object of this process. A table holds addresses, so it cannot be saved: "
            "pass a live table to a saved program as an input"
        )
    KNOWN_TABLES.add(table.data_ptr())  # a compiler's copy of one of ours
