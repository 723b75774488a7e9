"""A widget's place in a cell's output, which outlasts the widget.

After a reload a page may be unable to get the widget back: the kernel is busy, or is a new one. So
plain HTML follows it, which the live widget's own style hides, and which in turn hides the error
that the page shows for a widget that it cannot find.
"""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from IPython.display import DisplayHandle
    from ipywidgets import Widget

# The element around each output, in JupyterLab and in Notebook 6.
_OUTPUTS = ".jp-OutputArea-child", ".output_area"


class Outputs:
    """Every output in which one widget is shown."""

    def __init__(self) -> None:
        self._mark = f"sk-stand-in-{os.urandom(4).hex()}"
        self._shown: list[tuple[DisplayHandle, DisplayHandle]] = []

    @property
    def live_style(self) -> str:
        """To go inside the widget."""
        hidden = ", ".join([f".{self._mark}", *(f"{one}:has(.{self._mark})" for one in _OUTPUTS)])
        return f"<style>{hidden} {{ display: none !important; }}</style>"

    def show(self, widget: "Widget", stand_in: str) -> None:
        from IPython.display import display

        live = display(widget, display_id=True)
        self._shown.append((live, display(self._wrapped(stand_in), raw=True, display_id=True)))

    def update(self, stand_in: str) -> None:
        for _, behind in self._shown:
            behind.update(self._wrapped(stand_in), raw=True)

    def close(self, last_words: str) -> None:
        while self._shown:
            live, behind = self._shown.pop()
            # Notebook 6 removes a widget's output along with the widget.
            live.update({"text/html": "<span></span>"}, raw=True)
            behind.update({"text/html": last_words}, raw=True)

    def _wrapped(self, html: str) -> dict[str, str]:
        lost = ", ".join(
            f"{one}:has(+ {one} .{self._mark}):not(:has(.sk-panel))" for one in _OUTPUTS
        )
        style = f"<style>{lost} {{ display: none; }}</style>"
        return {"text/html": f'<div class="{self._mark}">{style}{html}</div>'}
