"""Keeping one panel on the page, and fresh."""

import logging
import threading
import time

from streamkit.memory.leaks import ipython
from streamkit.memory.usage import usage
from streamkit.ui.widgets import reading, render
from streamkit.ui.widgets.turns import turns

_REFRESH = 1.0

_current: "Monitor | None" = None


class Monitor:
    """The live panel. `close` removes it."""

    def __init__(self, in_notebook: bool) -> None:
        self._view = _PanelView() if in_notebook else None

    def close(self) -> None:
        view, self._view = self._view, None
        if view is not None:
            view.close()

    def __repr__(self) -> str:
        now = reading.read(usage())
        lines = [
            f"{row.name}: {row.samples:,} samples, {row.share:.0%} cached" for row in now.datasets
        ]
        return "\n".join([repr(now.usage), *lines])

    def _ipython_display_(self) -> None:
        """Show the panel again, unless `monitor()` has just done so in this cell."""
        if self._view is not None and not self._view.is_just_shown:
            self._view.show()


class _PanelView:
    """Shows a panel, and refreshes it in each turn, after each cell, or else from a thread."""

    def __init__(self) -> None:
        from streamkit.ui.widgets.panel import Panel
        from streamkit.ui.widgets.parts import Outputs

        self.is_just_shown = True
        self._has_failed = False
        self._closed = threading.Event()
        self._refreshed = 0.0
        self._outputs = Outputs()
        self.panel = Panel(self._outputs.live_style)
        self.show()
        turns.add(self)
        self._thread = threading.Thread(target=self._run, name="streamkit-monitor", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        turns.remove(self)
        self._thread.join(5)
        self._outputs.close(render.stand_in(self.panel.latest, is_closed=True))
        self.panel.close()

    def show(self) -> None:
        self._outputs.show(self.panel.widget, render.stand_in(self.panel.latest))

    def take_a_turn(self) -> None:
        if (now := time.monotonic()) - self._refreshed > _REFRESH:
            self._refreshed = now
            self._refresh()
            if self._outputs.is_stale:
                self._update_stand_in()

    def _update_stand_in(self) -> None:
        self._outputs.update(render.stand_in(self.panel.latest))

    def after_cell(self) -> None:
        self.is_just_shown = False
        self._refresh()
        self.panel.resend()
        self._update_stand_in()

    def _run(self) -> None:
        while not self._closed.wait(_REFRESH):
            turns.follow_optimisers()  # torch may have been imported by the cell that is running
            if time.monotonic() - self._refreshed > 1.5 * _REFRESH:  # no loop is doing it
                self._refresh()

    def _refresh(self) -> None:
        try:
            self.panel.refresh()
        except Exception:  # training must go on, and the panel's clock shows that it stands
            if not self._has_failed:
                logging.getLogger("streamkit").exception("Could not refresh the panel.")
            self._has_failed = True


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
    in_notebook = hasattr(ipython.shell(), "kernel")
    _current = Monitor(in_notebook)
    if not in_notebook:
        print(_current)
    return _current
