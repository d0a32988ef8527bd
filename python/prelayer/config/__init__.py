"""Model configs, in pure Python."""
