"""Pixel arithmetic for steps, on 8-bit arrays."""
