"""Where a `BatchError` that was pickled by the first release looks for its class."""

from prelayer.ops.faults import BatchError

__all__ = ["BatchError"]
