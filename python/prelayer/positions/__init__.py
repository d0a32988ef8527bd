"""Rotary positions of prompts."""
