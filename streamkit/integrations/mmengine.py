"""`EmptyCacheHook` as an mmengine hook."""

from importlib import import_module
from typing import Any

from streamkit.integrations.frameworks import installed
from streamkit.memory import hook

__all__ = ["EmptyCacheHook"]

installed("mmengine")
_Hook: Any = import_module("mmengine.hooks").Hook


class EmptyCacheHook(hook.EmptyCacheHook, _Hook):
    """``sk.EmptyCacheHook`` for mmengine's Runner: mmengine's own hook, plus ``collect``.

    It fires while training, validating and testing. It does not replace mmengine's hook in the
    registry; in a config, its type is ``"streamkit.integrations.mmengine.EmptyCacheHook"``.

    Example::

        runner = Runner(..., custom_hooks=[EmptyCacheHook(collect=True)])
    """

    priority = "NORMAL"

    def _before_epoch(self, *args: object, **kwargs: object) -> None:
        self._fire(self.before_epoch)

    def _after_iter(self, *args: object, **kwargs: object) -> None:
        self._fire(self.after_iter)

    def _after_epoch(self, *args: object, **kwargs: object) -> None:
        self._fire(self.after_epoch)
