"""A small offline engine, for running a vision-language model over many requests."""

from prelayer.engine.answer import Answer, Choice
from prelayer.engine.llm import LLM

__all__ = ["LLM", "Answer", "Choice"]
