"""Where the first release kept these functions."""

from prelayer.models.table import known_families, register_family

__all__ = ["known_families", "register_family"]
