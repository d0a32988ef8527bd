"""Reads and checks what callers hand in: configs, a processor's outputs, and positions of their own."""
