"""Samples before decoding: their keys, their labels and their raw values."""
