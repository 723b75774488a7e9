"""Keeping one panel on the page, and fresh."""

import os
import threading
import time
from collections.abc import Callable

from streamkit.memory import ipython, registry
from streamkit.widgets import clicks, reading

_REFRESH = 1.0
_CLICKS = 0.1

_current: "Monitor | None" = None


class _Ticker:
    """Keeps `tick` out of the panel's public members."""

    def __init__(self, tick: Callable[[], None]) -> None:
        self.tick = tick


class Monitor:
    """The live panel. `close` removes it."""

    def __init__(self, shell: ipython.Shell) -> None:
        self._shell, self._owner = shell, os.getpid()
        self._closed = threading.Event()
        self._refreshed = self._served = 0.0
        self._just_shown = True
        if shell is None:
            return
        from IPython.display import display

        from streamkit.widgets.panel import Panel

        self._panel = Panel()
        display(self._panel.widget)
        self._ticker = _Ticker(self._tick)
        registry.panels.add(self._ticker)
        shell.events.register("post_run_cell", self._after_cell)
        self._thread = threading.Thread(target=self._run, name="streamkit-monitor", daemon=True)
        self._thread.start()

    def _tick(self) -> None:
        """Loaders call this between batches, so it must usually cost next to nothing."""
        now = time.monotonic()
        if now - self._served > _CLICKS and os.getpid() == self._owner:
            self._served = now
            clicks.serve([button.comm.comm_id for button in self._panel.buttons if button.comm])
            if now - self._refreshed > _REFRESH:
                self._refreshed = now
                self._refresh()

    def close(self) -> None:
        if self._shell is not None and not self._closed.is_set():
            self._closed.set()
            registry.panels.discard(self._ticker)
            self._shell.events.unregister("post_run_cell", self._after_cell)
            self._thread.join(5)
            self._panel.close()

    def __repr__(self) -> str:
        now = reading.read()
        lines = [
            f"{row.name}: {row.samples:,} samples, {row.share:.0%} cached" for row in now.datasets
        ]
        return "\n".join([repr(now.usage), *lines])

    def _ipython_display_(self) -> None:
        """As a cell's last line, `monitor()` has shown itself already."""
        from IPython.display import display

        if self._shell is not None and not self._just_shown and not self._closed.is_set():
            display(self._panel.widget)

    def _after_cell(self, *result: object) -> None:
        self._just_shown = False
        self._refresh()
        self._panel.resend()

    def _run(self) -> None:
        while not self._closed.wait(_REFRESH):
            if time.monotonic() - self._refreshed > 1.5 * _REFRESH:  # no loader is doing it
                self._refresh()

    def _refresh(self) -> None:
        try:
            self._panel.refresh()
        except (OSError, ValueError):  # a probe failed; training goes on, and the clock shows it
            return


def monitor() -> Monitor:
    """Show live RAM and GPU use, with buttons that release caches.

    There is one panel: calling this again replaces it, and ``.close()`` on the result removes it.
    Outside a notebook it prints one reading as text.

    Example::

        sk.monitor()
    """
    global _current
    if _current is not None:
        _current.close()
    shell = ipython.shell()
    in_notebook = hasattr(shell, "kernel")
    _current = Monitor(shell if in_notebook else None)
    if not in_notebook:
        print(_current)
    return _current
