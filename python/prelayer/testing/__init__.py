"""Checks someone else's `get_rope_index` against prelayer's positions."""

from prelayer.testing.differences import Difference, assert_same_positions, find_difference

__all__ = ["Difference", "assert_same_positions", "find_difference"]
