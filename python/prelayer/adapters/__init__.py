"""Rows that come from files: soft prompts and prompt embeddings."""
