"""Moves one transformers model onto prelayer's position builder, media merge and rotary op."""

from prelayer.integrations.transformers.patching import MODEL_TYPES, is_patched, patch, unpatch

__all__ = ["MODEL_TYPES", "is_patched", "patch", "unpatch"]
