"""Soft prompts and prompt embeddings: their files, the managers that cache them, and prefix-cache keys."""
