"""Feeds an engine loop of your own, on transformers' continuous batching, from an InputState."""

from prelayer.integrations.transformers.hook import InputHook, NoFreeSlotError

__all__ = ["InputHook", "NoFreeSlotError"]
