"""A batch job on transformers' scheduler and KV cache. docs/design.md follows a request through these files."""
