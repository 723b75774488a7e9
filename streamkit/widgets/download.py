"""A download in the background, with a widget."""

import contextlib
import os
import threading
import time
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

from streamkit.downloads.background import BackgroundDownload
from streamkit.memory import ipython
from streamkit.util.units import format_size
from streamkit.widgets import clicks, render

_REFRESH = 0.25
_COLOURS = {"paused": render.PREFETCH, "failed": render.ALARM}


class Download:
    """`sk.download` in the background, with the same arguments but `progress`.

    Displayed in a notebook, it shows progress, speed and time left, with buttons to pause and
    resume. Every method may be repeated, from any thread.

    Example::

        job = sk.Download("https://example.com/photos.zip", "data/").start()
        display(job)
        archive = job.wait()
    """

    def __init__(
        self,
        url: str | Sequence[str],
        dest: str | os.PathLike[str] | None = None,
        *,
        checksum: str | None = None,
        headers: Mapping[str, str] | None = None,
        connections: int | str = "auto",
    ) -> None:
        self._job = BackgroundDownload(
            url, dest, checksum=checksum, headers=headers, connections=connections
        )
        self._view: _View | None = None

    def start(self) -> "Download":
        """Start, or resume after a pause or a failure. Example: ``job = job.start()``."""
        self._job.start()
        self._refresh()
        return self

    def pause(self) -> None:
        """Stop, and keep what has arrived. Example: ``job.pause()``."""
        self._job.pause()
        self._refresh()

    def wait(self) -> Path:
        """Start or resume if need be, and return the file's path once it is there.

        If it is paused meanwhile, this waits for it to be resumed. Interrupting the wait leaves
        the download running. A failure raises `DownloadError`; `start` tries again.

        Example: ``archive = job.wait()``.
        """
        if self._job.state != "failed":
            self.start()
        while self._job.state in ("running", "paused"):
            if self._job.state == "paused":
                time.sleep(_REFRESH)
            _linger(self._job)
            if self._view:
                clicks.serve(self._view.comm_ids())
            self._refresh()
        self._refresh()
        return self._job.wait()

    def __repr__(self) -> str:
        job = self._job
        error = f". {job.error}" if job.error else ""
        return f"<Download {job.name}: {_amount(job)}, {_status(job, job.state)}{error}>"

    def _ipython_display_(self) -> None:
        from IPython.display import display

        shell = ipython.shell()
        if not hasattr(shell, "kernel"):
            print(self)
            return
        self._view = self._view or _View(self._job, shell)
        display(self._view.widget)

    def _refresh(self) -> None:
        if self._view:
            self._view.refresh()


class _View:
    """The widgets of one job, and a thread that refreshes them only while it is running."""

    def __init__(self, job: BackgroundDownload, shell: ipython.Shell) -> None:
        import ipywidgets

        self._job, self._shell = job, shell
        self._lock, self._following = threading.Lock(), False
        self._text = ipywidgets.HTML(layout={"width": "100%"})
        self._pause = ipywidgets.Button(description="Pause", layout={"width": "auto"})
        self._resume = ipywidgets.Button(description="Resume", layout={"width": "auto"})
        for button in (self._pause, self._resume):
            button.on_click(self._click)
            clicks.allow_subshells(button)
        self._buttons = ipywidgets.HBox([self._pause, self._resume]).add_class("sk-buttons")
        style = ipywidgets.HTML(render.STYLE, layout={"display": "none"})
        self.widget = ipywidgets.VBox([style, self._text, self._buttons]).add_class("sk-panel")
        shell.events.register("post_run_cell", self._after_cell)
        self.refresh()

    def comm_ids(self) -> list[str]:
        return [button.comm.comm_id for button in (self._pause, self._resume) if button.comm]

    def refresh(self) -> None:
        with self._lock:
            if self._draw() == "running" and not self._following:
                threading.Thread(target=self._follow, name="streamkit-view", daemon=True).start()
                self._following = True

    def _follow(self) -> None:
        while True:
            _linger(self._job)
            with self._lock:
                if self._draw() != "running":
                    self._following = False
                    return

    def _draw(self) -> str:
        """Show the job, and return the state that was shown."""
        state = self._job.state
        self._text.value = _html(self._job, state)
        self._pause.disabled = state != "running"
        self._resume.disabled = state in ("running", "done")
        self._resume.description = {"new": "Start", "failed": "Try again"}.get(state, "Resume")
        self._buttons.layout.display = "none" if state == "done" else "flex"
        return state

    def _click(self, button: object) -> None:
        if button is self._pause:
            self._job.pause()
        else:
            self._job.start()
        self._resend()

    def _after_cell(self, *result: object) -> None:
        if self._job.state == "done":
            self._shell.events.unregister("post_run_cell", self._after_cell)
        self._resend()

    def _resend(self) -> None:
        """Colab drops what a thread sends while no cell is running."""
        self.refresh()
        with self._lock:
            for widget in (self._text, self._pause, self._resume, self._buttons.layout):
                widget.send_state()


def _linger(job: BackgroundDownload) -> None:
    """Wait until the next refresh is due, or the job stops running."""
    if job.state == "running":
        # Besides a timeout or a pause this hides a failure, but the job keeps that for `wait`.
        with contextlib.suppress(Exception):
            job.wait(_REFRESH)


def _amount(job: BackgroundDownload) -> str:
    done, total = job.done, job.total
    return format_size(done) + ("" if total is None else f" of {format_size(total)}")


def _status(job: BackgroundDownload, state: str) -> str:
    if state != "running":
        return "not started" if state == "new" else state
    done, total, speed = job.done, job.total, job.speed
    if total and done >= total:
        return "checking"
    if not speed:
        return "waiting"
    left = f" · {_duration((total - done) / speed)} left" if total else ""
    return f"{format_size(speed)}/s{left}"


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(max(1, round(seconds)), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def _html(job: BackgroundDownload, state: str) -> str:
    name, total, error = escape(job.name), job.total, job.error
    share = 1.0 if state == "done" else min(1.0, job.done / total) if total else 0.0
    figure = f"{int(100 * share)}%" if total or state == "done" else ""
    alarm = f'style="background:{render.ALARM}1f;white-space:pre-wrap"'
    return (
        f'<div class="sk-ram"><div class="sk-split"><div class="sk-cut" title="{name}">'
        f'<span class="sk-big">{figure}</span> <b>{name}</b></div>'
        '<div class="sk-dim"><b>streamkit</b></div></div>'
        f"{render.bar([(share, _COLOURS.get(state, render.CACHE))], 1)}"
        f'<div class="sk-split sk-dim"><span>{_amount(job)}</span>'
        f"<span>{_status(job, state)}</span></div></div>"
    ) + (f'<div class="sk-note" {alarm}>{escape(error)}</div>' if error else "")
