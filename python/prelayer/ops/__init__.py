"""Importing this package registers `torch.ops.prelayer`."""

from prelayer.ops import backend, fused, merge, paged, rotary, step

__all__ = ["backend", "fused", "merge", "paged", "rotary", "step"]
