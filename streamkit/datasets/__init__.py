"""Samples: labels, the transform plan, views and folds."""
