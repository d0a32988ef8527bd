"""Importing this package registers `torch.ops.prelayer`."""

from prelayer.ops import loading, step_fakes

__all__ = ["loading", "step_fakes"]
