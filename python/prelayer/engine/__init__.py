"""A small offline engine, for running a vision-language model over many requests."""

from prelayer.engine.llm import LLM
from prelayer.engine.sequence import Answer

__all__ = ["LLM", "Answer"]
