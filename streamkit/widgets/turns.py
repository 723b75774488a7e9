"""Getting a turn while a cell runs, in which to serve clicks on a widget.

Loaders, datasets and folds give one between batches. For any other training loop, torch's hook
after each optimiser step does.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Collection
from typing import Any

from streamkit.memory import ipython, registry
from streamkit.widgets import clicks

_BETWEEN_TURNS = 0.1
# After this long without a turn, the user is told that clicks are waiting.
_PATIENCE = 2.0

_optimiser_hook: Any = None
_hooking = threading.Lock()


class Turns:
    """Serves clicks on the buttons of `comm_ids`, and then calls `then`."""

    def __init__(
        self,
        shell: ipython.Shell,
        comm_ids: Callable[[], Collection[str]],
        after_cell: Callable[[], None],
        then: Callable[[], None] | None = None,
    ) -> None:
        self.cell_is_running = True
        self._shell = shell
        self._comm_ids = comm_ids
        self._after_cell = after_cell
        self._then = then
        self._owner = os.getpid()
        self._last = time.monotonic()
        self._events = {"pre_run_cell": self._cell_began, "post_run_cell": self._cell_ended}
        for event, callback in self._events.items():
            shell.events.register(event, callback)
        registry.panels.add(self)
        follow_optimisers()

    @property
    def clicks_wait(self) -> bool:
        return self.cell_is_running and time.monotonic() - self._last > _PATIENCE

    def tick(self) -> None:
        """It is called for every batch, so it must usually cost next to nothing."""
        now = time.monotonic()
        if now - self._last < _BETWEEN_TURNS or os.getpid() != self._owner:
            return
        if threading.current_thread() is threading.main_thread():
            self._last = now
            clicks.serve(self._comm_ids())
            if self._then is not None:
                self._then()

    def close(self) -> None:
        registry.panels.discard(self)
        while self._events:
            self._shell.events.unregister(*self._events.popitem())
        follow_optimisers()

    def _cell_began(self, *info: object) -> None:
        self.cell_is_running = True
        self._last = time.monotonic()
        follow_optimisers()

    def _cell_ended(self, *result: object) -> None:
        self.cell_is_running = False
        self._after_cell()


def follow_optimisers() -> None:
    """Have the hook in place while there is a widget. It waits for the user to import torch."""
    global _optimiser_hook
    optimisers = sys.modules.get("torch.optim.optimizer")
    register = getattr(optimisers, "register_optimizer_step_post_hook", None)
    with _hooking:
        if not any(registry.panels):
            if _optimiser_hook is not None:
                _optimiser_hook.remove()
            _optimiser_hook = None
        elif _optimiser_hook is None and register is not None:
            _optimiser_hook = register(_after_a_step)


def _after_a_step(*arguments: object) -> None:
    if not sys.modules["torch"].compiler.is_compiling():
        registry.tick()
