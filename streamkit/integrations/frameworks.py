"""Importing a framework that may not be installed."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType


def installed(*names: str) -> list[ModuleType]:
    """Import those of a framework's packages that are installed; at least one must be.

    A package that is there but broken raises its own error, which says more than ours would.
    """
    if found := [import_module(name) for name in names if find_spec(name)]:
        return found
    raise ModuleNotFoundError(
        f"streamkit.integrations.{names[0]} needs {names[0]}. "
        f"Install it with: pip install {names[0]}",
        name=names[0],
    )
