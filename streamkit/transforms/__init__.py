"""Transforms as steps: what is known about each, and how it is given a sample."""
