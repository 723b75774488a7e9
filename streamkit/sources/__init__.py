"""Bytes by name, from folders and archives read in place."""
