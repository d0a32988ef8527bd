"""Where the first release kept this class."""

from prelayer.models.family import Family

__all__ = ["Family"]
