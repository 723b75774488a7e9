"""The panel's widgets, and what its buttons do."""

import collections
import functools
import threading
from collections.abc import Callable

import ipywidgets

from streamkit.budgets.configure import configure
from streamkit.budgets.usage import usage
from streamkit.memory import registry
from streamkit.memory.release import process_bytes, release
from streamkit.memory.variables import find_variables
from streamkit.util.units import format_size
from streamkit.widgets import clicks, reading, render

# Made up front: a widget made later, from a thread, may never reach Colab's front end.
_ROWS = 6
_BUDGETS = sorted(base << power for base in (64 << 20, 96 << 20) for power in range(16))


class Panel:
    """The widgets. `refresh` and the buttons may be used from any thread, at any time."""

    def __init__(self) -> None:
        self._made: list[ipywidgets.Widget] = []
        self.buttons: list[ipywidgets.Widget] = []
        self._history: collections.deque[render.Point] = collections.deque(maxlen=2 * render.WINDOW)
        self._drawing, self._acting = threading.Lock(), threading.Lock()
        self._shown: list[registry.CacheReport] = []
        self._overview, self._more, self._note = (self._html(width="100%") for _ in range(3))
        self._budget = self._html(margin="0 0 0 auto")
        self._rows = [
            self._box(
                self._html(flex="1 1 0"),
                self._button("Release", functools.partial(self._release_one, row)),
            )
            for row in range(_ROWS)
        ]
        controls = self._box(
            self._button("Release all", self._releaser("Release all", True, True), "sk-main"),
            self._button("Release cache", self._releaser("Release cache", True, False)),
            self._button("Free GPU", self._releaser("Free GPU", False, True)),
            self._button("Largest variables", lambda: render.holders(find_variables())),
            self._budget,
            self._button("−", functools.partial(self._step_budget, -1)),
            self._button("+", functools.partial(self._step_budget, 1)),
        ).add_class("sk-buttons")
        style = self._html(display="none")
        style.value = render.STYLE
        parts = [style, self._overview, *self._rows, self._more, controls, self._note]
        self.widget = self._keep(ipywidgets.VBox(parts)).add_class("sk-panel")
        self.refresh()

    def refresh(self) -> None:
        if not self._drawing.acquire(blocking=False):
            return  # another thread is at it
        try:
            now = reading.read()
            self._history.append(render.Point(now.time, now.usage.process, now.usage.cache))
            self._overview.value = render.overview(now, self._history, list(registry.events))
            self._budget.value = render.budget(now.usage.budget)
            self._shown = now.datasets[-_ROWS:]
            for position, row in enumerate(self._rows):
                row.layout.display = "flex" if position < len(self._shown) else "none"
                if position < len(self._shown):
                    row.children[0].value = render.dataset(self._shown[position])
            hidden = len(now.datasets) - _ROWS
            self._more.value = f'<span class="sk-dim">and {hidden} older</span>' * (hidden > 0)
        finally:
            self._drawing.release()

    def resend(self) -> None:
        """Send every value again: Colab drops what a thread sends while no cell is running."""
        for widget in (self._overview, self._budget, self._more, self._note):
            widget.send_state("value")
        for row in self._rows:
            row.children[0].send_state("value")
            row.layout.send_state("display")

    def close(self) -> None:
        """Take the widgets off the page, and out of ipywidgets' own registry."""
        with self._drawing:
            for widget in reversed(self._made):
                for part in (widget, widget.layout, getattr(widget, "style", None)):
                    if part is not None:
                        part.close()

    def _keep(self, widget: ipywidgets.Widget) -> ipywidgets.Widget:
        self._made.append(widget)
        return widget

    def _html(self, **layout: str) -> ipywidgets.HTML:
        return self._keep(ipywidgets.HTML(layout=layout))

    def _box(self, *children: ipywidgets.Widget) -> ipywidgets.HBox:
        layout = {"align_items": "center", "flex_flow": "row wrap", "overflow": "visible"}
        return self._keep(ipywidgets.HBox(children, layout=layout))

    def _button(
        self, label: str, action: Callable[[], str], style: str = "sk-plain"
    ) -> ipywidgets.Button:
        button = ipywidgets.Button(description=label, layout={"width": "auto"}).add_class(style)
        button.on_click(lambda _: self._act(action))
        clicks.allow_subshells(button)
        self.buttons.append(button)
        return self._keep(button)

    def _act(self, action: Callable[[], str]) -> None:
        with self._acting:
            try:
                self._note.value = action()
            except Exception as error:  # raised, it would replace the traceback that %debug shows
                self._note.value = render.note("That failed:", f"{type(error).__name__}: {error}")
        self.refresh()

    def _releaser(self, title: str, cache: bool, history: bool) -> Callable[[], str]:
        return lambda: render.note(f"{title}:", repr(release(cache, history=history)))

    def _release_one(self, position: int) -> str:
        for row in self._shown[position : position + 1]:
            if cache := row.cache and row.cache():
                before = process_bytes()
                cache.release()
                freed = format_size(max(0, before - process_bytes()))
                registry.mark("release", freed)
                return render.note(f"{row.name}:", f"Released {freed} of RAM.")
        return render.note("Nothing to release:", "that dataset has gone, or has no cache.")

    def _step_budget(self, direction: int) -> str:
        before = usage()
        beyond = [size for size in _BUDGETS[::direction] if (size - before.budget) * direction > 0]
        if not beyond or beyond[0] > before.limit:
            return render.note("Budget:", "that is as far as it goes here. See sk.configure.")
        configure(memory=beyond[0])
        freed = format_size(max(0, before.process - process_bytes()))
        return render.note("Budget:", f"now {format_size(beyond[0])}. Released {freed} of RAM.")
