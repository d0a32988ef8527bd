"""Where the first release kept this class."""

from prelayer.models.fields import HFConfig

__all__ = ["HFConfig"]
