"""Importing this package registers `torch.ops.prelayer`."""

from prelayer.ops import loading, rotary, step_fakes

__all__ = ["loading", "rotary", "step_fakes"]
