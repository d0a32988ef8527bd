"""The rotation of q and k by their positions."""
