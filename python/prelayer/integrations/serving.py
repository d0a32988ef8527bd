"""Generation for a batch of mixed requests, on transformers' scheduler and KV cache."""

from prelayer.integrations.transformers.generation.api import generate
from prelayer.integrations.transformers.generation.requests import Request, Result

__all__ = ["Request", "Result", "generate"]
