"""The panel's widgets, and what its buttons do."""

import collections
import functools
import threading
import time
from collections.abc import Callable

from ipywidgets import Button, HBox

from streamkit.memory import release
from streamkit.memory.budget import registry
from streamkit.memory.configure import configure
from streamkit.memory.leaks import variables
from streamkit.memory.trend import Trend
from streamkit.memory.usage import usage
from streamkit.ui.widgets import reading, render
from streamkit.ui.widgets.parts import Parts
from streamkit.ui.widgets.turns import turns
from streamkit.util.text import format_size

_VARIABLE_ROWS = 8
# A click that comes sooner than this after a new list was aimed at the one before.
_TIME_TO_READ = 0.3
_STILL_HELD = " Another variable still holds it, or a loader's workers do until they end."

_DATASET_ROWS = 6
_BUDGETS = sorted(base << power for base in (64 << 20, 96 << 20) for power in range(16))


class Panel:
    """The widgets. `refresh` and the buttons may be used from any thread, at any time."""

    def __init__(self, more_style: str) -> None:
        self._parts = parts = Parts()
        self.buttons, self.resend = parts.buttons, parts.resend
        self._history = collections.deque[render.Point](maxlen=2 * render.WINDOW)
        self._drawing, self._acting = threading.Lock(), threading.Lock()
        self._shown: list[registry.CacheReport] = []
        self._overview, self._more, self._warnings, self._note = (
            parts.html(width="100%") for _ in range(4)
        )
        self._budget = parts.html(margin="0 0 0 auto")
        self._variables = _VariableList(parts, self._act)
        self._rows = [
            parts.row(
                parts.html(flex="1 1 0"),
                self._button("Release", functools.partial(self._release_one, row)),
                wraps=False,
            )
            for row in range(_DATASET_ROWS)
        ]
        controls = parts.row(
            self._release_button("Release all", cache=True, history=True).add_class("sk-main"),
            self._button("Release cache", functools.partial(_released, "Release cache")),
            self._release_button("Free GPU", cache=False, history=True),
            self._button("Largest variables", self._variables.show),
            self._budget,
            self._button("−", functools.partial(self._step_budget, -1)),
            self._button("+", functools.partial(self._step_budget, 1)),
        ).add_class("sk-buttons")
        self.widget = parts.column(
            parts.html(render.STYLE + more_style, display="none"),
            *(self._overview, *self._rows, self._more),
            *(controls, self._warnings, self._note, *self._variables.widgets),
        ).add_class("sk-panel")
        self._trend = Trend()
        self.latest = reading.read(usage())
        self.refresh()

    def refresh(self) -> None:
        if not self._drawing.acquire(blocking=False):
            return  # another thread is at it
        try:
            use = usage()
            self._trend.look(use, turns.cell_is_running)
            self.latest = now = reading.read(use, self._trend.verdict)
            self._history.append(render.Point(now.time, now.usage.process, now.usage.cache))
            self._overview.value = render.overview(now, self._history, list(registry.events))
            self._budget.value = render.budget(now.usage.budget)
            waits = render.CLICKS_WAIT if turns.clicks_wait else ""
            self._warnings.value = render.warning(now.verdict) + render.warning(waits)
            self._shown = now.datasets[-_DATASET_ROWS:]
            for position, row in enumerate(self._rows):
                row.layout.display = "flex" if position < len(self._shown) else "none"
                if position < len(self._shown):
                    row.children[0].value = render.dataset(self._shown[position])
            hidden = len(now.datasets) - _DATASET_ROWS
            self._more.value = render.aside(f"and {hidden} older") if hidden > 0 else ""
        finally:
            self._drawing.release()

    def close(self) -> None:
        with self._drawing:
            self._parts.close()

    def _button(self, label: str, action: Callable[[], str]) -> Button:
        return self._parts.button(label, functools.partial(self._act, action))

    def _act(self, action: Callable[[], str]) -> None:
        with self._acting:
            try:
                self._note.value = action()
            except Exception as error:  # raised, it would replace the traceback that %debug shows
                self._note.value = render.note("That failed:", f"{type(error).__name__}: {error}")
        self.refresh()

    def _release_button(self, title: str, cache: bool, history: bool) -> Button:
        def act() -> str:
            self._variables.hide()  # what it lists may be about to go
            return render.note(f"{title}:", repr(release.release(cache, history=history)))

        return self._button(title, act)

    def _release_one(self, position: int) -> str:
        for row in self._shown[position : position + 1]:
            if cache := row.cache and row.cache():
                return _released(row.name, cache)
        return render.note("Nothing to release:", "that dataset has gone, or has no cache.")

    def _step_budget(self, direction: int) -> str:
        before = usage()
        beyond = [size for size in _BUDGETS[::direction] if (size - before.budget) * direction > 0]
        if not beyond or beyond[0] > before.limit:
            return render.note("Budget:", "that is as far as it goes here. See sk.configure.")
        configure(memory=beyond[0])
        freed = format_size(max(0, before.process - release.process_bytes()))
        return render.note("Budget:", f"now {format_size(beyond[0])}. Released {freed} of RAM.")


def _released(title: str, only: registry.Holder | None = None) -> str:
    """Release all caches, or `only` one, and give the note that says so."""
    return render.note(f"{title}:", f"Released {format_size(release.release_caches(only))} of RAM.")


class _VariableList:
    """The largest variables, by name alone, with buttons that empty or delete them.

    A click may have been queued for minutes, and says only which button it was. So a row keeps its
    variable until the list is asked for again, and the buttons that confirm are the row's own, and
    are not on the page until its question is. `act` runs an action, and shows the note it returns.
    """

    def __init__(self, parts: Parts, act: Callable[[Callable[[], str]], None]) -> None:
        self._act = act
        self._listed: dict[int, tuple[str, variables.Place]] = {}  # by row
        self._listed_at = 0.0
        self._rows = [self._row(parts, position) for position in range(_VARIABLE_ROWS)]
        self._rest = parts.html(width="100%")
        self.widgets = [*self._rows, self._rest]
        self.hide()

    def show(self) -> str:
        found = release.scan_now()
        largest = found.holders[:_VARIABLE_ROWS]
        self.hide()
        for position, one in enumerate(largest):
            place = found.places[one.name]
            self._listed[position] = one.name, place
            text, _, _, ask = self._rows[position].children
            text.value = render.variable(one, largest[0].ram + largest[0].gpu)
            ask.disabled = not (place.can_be_deleted or place.can_be_emptied)
            self._rows[position].layout.display = "flex"
        rest = release.in_no_variable(release.unexplained_by(found))
        self._rest.value = render.aside(f"In no variable: {rest}.")
        self._listed_at = time.monotonic()
        least = format_size(variables.SMALLEST)
        return render.note(
            "Largest variables:", f"{len(found.holders) or 'none'} of {least} or more."
        )

    def hide(self) -> None:
        self._listed, self._rest.value = {}, ""
        self._withdraw_answers()
        for row in self._rows:
            row.layout.display = "none"
            row.children[0].value = ""

    def _row(self, parts: Parts, position: int) -> HBox:
        def button(label: str, action: Callable[[int], str]) -> Button:
            return parts.button(label, lambda: self._click(position, action))

        empty = button("Empty it", functools.partial(self._answer, variables.empty, "Emptied"))
        delete = button("Delete it", functools.partial(self._answer, variables.delete, "Deleted"))
        answers = empty.add_class("sk-answer"), delete.add_class("sk-answer")
        row = parts.row(
            parts.html(flex="1 1 0"), *answers, button("Delete", self._ask), wraps=False
        )
        return row.add_class("sk-variable")

    def _click(self, position: int, action: Callable[[int], str]) -> None:
        if position in self._listed and time.monotonic() - self._listed_at > _TIME_TO_READ:
            self._act(functools.partial(action, position))

    def _withdraw_answers(self) -> None:
        for row in self._rows:
            _, empty, delete, _ = row.children
            empty.disabled = delete.disabled = True

    def _ask(self, position: int) -> str:
        name, place = self._listed[position]
        is_in_use = variables.is_in_use(place)
        self._withdraw_answers()
        _, empty, delete, _ = self._rows[position].children
        empty.disabled = not place.can_be_emptied
        delete.disabled = not place.can_be_deleted or (is_in_use and place.can_be_emptied)
        if not is_in_use:
            return render.note(f"Delete {name}?", "It cannot be undone.")
        if place.can_be_emptied:
            text = "The running cell uses it, and goes on with it empty. It cannot be undone."
            return render.note(f"Empty {name}?", text)
        return render.note(f"Delete {name}?", "The running cell uses it, and may fail without it.")

    def _answer(self, free: Callable[[variables.Place], bool], done: str, position: int) -> str:
        name, place = self._listed.pop(position)
        self._rows[position].layout.display = "none"
        before = release.in_use()
        if not free(place):
            return render.note(f"{name} was left alone:", "it has changed since it was listed.")
        freed = release.give_back(before)
        text = release.in_words(freed)
        if sum(freed) < variables.SMALLEST / 2:
            text += _STILL_HELD
        return render.note(f"{done} {name}.", text)
