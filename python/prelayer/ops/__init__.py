"""Importing this package registers `torch.ops.prelayer`."""

from prelayer.ops import backend, merge, rotary, step

__all__ = ["backend", "merge", "rotary", "step"]
