"""Adapters for training frameworks. Each module imports its framework; this one imports none."""
