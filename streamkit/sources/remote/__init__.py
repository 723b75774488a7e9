"""Archives that are far away, read a block at a time."""
