"""Reads tensors from files that nobody has vetted."""

from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

# How torch.save's zip archives, and bare pickles, begin.
_PICKLE_STARTS = (b"PK\x03\x04", *(bytes([0x80, protocol]) for protocol in range(2, 6)))


def read_safetensors(data: bytes, source: Path | str) -> dict[str, Tensor]:
    """The library checks every shape against the data's length before it allocates anything."""
    try:
        return safetensors.torch.load(data)
    except (safetensors.SafetensorError, KeyError, RuntimeError, ValueError) as error:
        if data.startswith(_PICKLE_STARTS) and data[8:9] != b"{":
            raise ValueError(f"{source} is a pickle, which could run code: save it as safetensors") from None
        raise ValueError(f"{source} is not a whole safetensors file: {error}") from None


def checked_file_rows(rows: Tensor, source: Path | str) -> Tensor:
    if rows.dim() != 2 or rows.numel() == 0:
        raise ValueError(f"{source} must hold rows of shape [n, hidden], got {list(rows.shape)}")
    if not rows.is_floating_point():
        raise ValueError(f"{source} must hold floats, got {rows.dtype}")
    check_finite(rows, str(source))
    return rows


def check_finite(rows: Tensor, name: str) -> None:
    """One NaN reaches every request of a batch, through masked attention's 0 * NaN."""
    finite = torch.isfinite(rows.float() if rows.element_size() == 1 else rows)
    if not finite.all():
        row, column = (~finite).nonzero()[0].tolist()
        raise ValueError(
            f"{name} must be finite, with no NaN or infinity, but holds {rows[row, column].item()} "
            f"at row {row}, column {column}"
        )
