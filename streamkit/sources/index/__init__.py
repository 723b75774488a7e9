"""A source's table of contents: building, searching and saving it."""
