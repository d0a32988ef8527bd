"""Importing this package registers `torch.ops.prelayer`."""

from prelayer.ops import backend, loading, merge, rotary, step_fakes

__all__ = ["backend", "loading", "merge", "rotary", "step_fakes"]
