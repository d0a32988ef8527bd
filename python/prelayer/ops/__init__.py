"""Importing this package registers `torch.ops.prelayer`."""

from prelayer.ops import loading, merge, rotary, step_fakes

__all__ = ["loading", "merge", "rotary", "step_fakes"]
