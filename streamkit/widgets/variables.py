"""The panel's list of the largest variables, each with a button that deletes it."""

import functools
from collections.abc import Callable

from streamkit.memory import release, variables
from streamkit.util.units import format_size
from streamkit.widgets import render
from streamkit.widgets.parts import Parts

_ROWS = 8
_DELETE, _CONFIRM = "Delete", "Really delete?"


class VariableList:
    """It keeps names and no values. `act` runs an action, and shows the note that it returns."""

    def __init__(self, parts: Parts, act: Callable[[Callable[[], str]], None]) -> None:
        self._listed: list[tuple[str, variables.Place]] = []
        self._armed: int | None = None
        self._rows = []
        for position in range(_ROWS):
            click = functools.partial(act, functools.partial(self._click, position))
            row = parts.row(parts.html(flex="1 1 0"), parts.button(_DELETE, click), wraps=False)
            self._rows.append(row.add_class("sk-variable"))
        self._rest = parts.html(width="100%")
        self.widgets = [*self._rows, self._rest]
        self.hide()

    def show(self) -> str:
        found = release.scan_now()
        holders = found.holders[:_ROWS]
        self.hide()
        self._listed = [(holder.name, found.places[holder.name]) for holder in holders]
        for row, holder in zip(self._rows, holders, strict=False):
            row.children[0].value = render.variable(holder, holders[0].ram + holders[0].gpu)
            row.layout.display = "flex"
        rest = release.in_no_variable(release.unexplained_by(found))
        self._rest.value = render.aside(f"In no variable: {rest}.")
        least = format_size(variables.SMALLEST)
        return render.note(
            "Largest variables:", f"{len(found.holders) or 'none'} of {least} or more."
        )

    def hide(self) -> None:
        self._listed, self._rest.value = [], ""
        self._arm(None)
        for row in self._rows:
            row.layout.display = "none"
            row.children[0].value = ""

    def _arm(self, armed: int | None) -> None:
        self._armed = armed
        for position, row in enumerate(self._rows):
            row.children[1].description = _CONFIRM if position == armed else _DELETE
            row.children[1].button_style = "danger" if position == armed else ""

    def _click(self, position: int) -> str:
        if position >= len(self._listed):
            return self.show()
        name, place = self._listed[position]
        if self._armed != position:
            self._arm(position)
            return render.note(f"Delete {name}?", "Click again to confirm. It cannot be undone.")
        before = release.in_use()
        is_deleted = variables.delete(place)
        freed = release.give_back(before)
        self.show()
        if not is_deleted:
            return render.note(f"{name} was not deleted:", "it has changed since it was listed.")
        text = release.in_words(freed)
        if sum(freed) < variables.SMALLEST / 2:
            text += " Something else still holds it, which the list may now name."
        return render.note(f"Deleted {name}.", text)
