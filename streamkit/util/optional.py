"""Importing the packages that only some users need."""

import importlib
from types import ModuleType

from streamkit.errors import SourceError

_ON_PIP = {"yaml": "PyYAML"}


def require_package(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except (ImportError, OSError):
        name = name.partition(".")[0]
        raise SourceError(
            f"These files need the {name} package. Run: pip install {_ON_PIP.get(name, name)}"
        ) from None
