"""Bytes from hosts."""
