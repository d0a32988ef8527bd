"""The classes that own the pointer tables."""
