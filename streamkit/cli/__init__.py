"""The ``streamkit`` command and its demo."""

from streamkit.cli.commands import main

__all__ = ["main"]
