"""A download in the background, with a widget."""

import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from html import escape
from pathlib import Path

from streamkit.downloads.download import BackgroundDownload
from streamkit.memory.budget import registry
from streamkit.memory.leaks import ipython
from streamkit.ui.widgets import render
from streamkit.ui.widgets.turns import turns
from streamkit.util import markup
from streamkit.util.text import format_size

_REFRESH = 0.25
_COLOURS = {"paused": render.PREFETCH, "failed": render.ALARM}
_WAY_BACK = "interrupt any cell that waits for it, and run this one again. What has arrived is kept"

_jobs = weakref.WeakValueDictionary[tuple[object, ...], BackgroundDownload]()
_views: dict[BackgroundDownload, "_View"] = {}  # until the job is done


class Download:
    """`sk.download` in the background, with the same arguments but `progress`.

    Displayed in a notebook, it shows progress, speed and time left, with buttons to pause and
    resume. Every method may be repeated, from any thread. Made again with the same arguments while
    the first is under way, it is that same download.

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
        job = BackgroundDownload(
            url, dest, checksum=checksum, headers=headers, connections=connections
        )
        # When a cell is run again, the job that it began may still be under way.
        earlier = _jobs.get(job.purpose)
        if earlier is None or earlier.state not in ("running", "paused"):
            _jobs[job.purpose] = earlier = job
        self._job = earlier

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
        the download running. A failure raises `DownloadError`, and the next call tries again.

        Example: ``archive = job.wait()``.
        """
        self.start()
        while self._job.state in ("running", "paused"):
            if self._job.state == "paused":
                time.sleep(_REFRESH)
            _linger(self._job)
            registry.tick()
        self._refresh()
        return self._job.wait()

    def __repr__(self) -> str:
        job = self._job
        error = f". {trouble}" if (trouble := _trouble(job)) else ""
        return f"<Download {job.name}: {_amount(job)}, {_status(job, job.state)}{error}>"

    def _ipython_display_(self) -> None:
        if not hasattr(ipython.shell(), "kernel"):
            print(self)
            return
        if self._job not in _views:
            _views[self._job] = _View(self._job)
        _views[self._job].show()

    def _refresh(self) -> None:
        if view := _views.get(self._job):
            view.refresh()


class _View:
    """The widgets of one job, and a thread that refreshes them only while it is running."""

    def __init__(self, job: BackgroundDownload) -> None:
        from streamkit.ui.widgets.parts import Outputs, Parts

        self._job = job
        self._lock, self._following = threading.Lock(), False
        self._outputs = Outputs()
        self._parts = parts = Parts()
        self._text, self._notes = parts.html(width="100%"), parts.html(width="100%")
        self._pause = parts.button("Pause", functools.partial(self._click, job.pause))
        self._resume = parts.button("Resume", functools.partial(self._click, job.start))
        self._buttons = parts.row(self._pause, self._resume).add_class("sk-buttons")
        styles = parts.html(render.STYLE + self._outputs.live_style, display="none")
        # Notes come and go, so they lie below the buttons, which then keep their place.
        self._widget = parts.column(styles, self._text, self._buttons, self._notes)
        self._widget.add_class("sk-panel")
        self._state_in_stand_in = ""
        turns.add(self)
        self.refresh()

    def show(self) -> None:
        self._outputs.show(self._widget, _stand_in(self._job))

    def refresh(self) -> None:
        with self._lock:
            if self._draw() == "running" and not self._following:
                threading.Thread(target=self._follow, name="streamkit-view", daemon=True).start()
                self._following = True

    take_a_turn = refresh

    def _follow(self) -> None:
        while True:
            _linger(self._job)
            turns.follow_optimisers()
            with self._lock:
                if self._draw() != "running":
                    self._following = False
                    return

    def _draw(self) -> str:
        """Show the job, and return the state that was shown."""
        state = self._job.state
        self._text.value = _html(self._job, state)
        waits = render.CLICKS_WAIT if turns.clicks_wait and state == "running" else ""
        self._notes.value = _alarm(self._job) + render.warning(waits)
        self._pause.disabled = state != "running"
        self._resume.disabled = state in ("running", "done")
        self._resume.description = {"new": "Start", "failed": "Try again"}.get(state, "Resume")
        self._buttons.layout.display = "none" if state == "done" else "flex"
        if state != self._state_in_stand_in or self._outputs.is_stale:
            self._state_in_stand_in = state
            self._outputs.update(_stand_in(self._job))
        return state

    def _click(self, action: Callable[[], None]) -> None:
        action()
        self._resend()

    def after_cell(self) -> None:
        self._resend()
        self._outputs.update(_stand_in(self._job))
        if self._job.state == "done":
            turns.remove(self)
            del _views[self._job]

    def _resend(self) -> None:
        self.refresh()
        with self._lock:
            self._parts.resend()


def _linger(job: BackgroundDownload) -> None:
    """Wait until the next refresh is due, or the job stops running."""
    if job.state == "running":
        # Besides a timeout or a pause this hides a failure, but the job keeps that for `wait`.
        with contextlib.suppress(Exception):
            job.wait(_REFRESH)


def _trouble(job: BackgroundDownload) -> str | None:
    setback = job.setback
    return setback.reason if setback else job.error


def _stand_in(job: BackgroundDownload) -> str:
    facts = [(f"At {time.strftime('%H:%M:%S')}", f"{_amount(job)}, {job.state}")]
    if job.state != "done":
        facts.append(("To get it back", _WAY_BACK))
    return markup.card(f"streamkit: {job.name}", facts)


def _amount(job: BackgroundDownload) -> str:
    done, total = job.done, job.total
    return format_size(done) + ("" if total is None else f" of {format_size(total)}")


def _status(job: BackgroundDownload, state: str) -> str:
    if state != "running":
        return "not started" if state == "new" else state
    if setback := job.setback:
        seconds = setback.until - time.monotonic()
        return f"next try in {_duration(seconds)}" if seconds > 0 else "trying again"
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
    name, total = escape(job.name), job.total
    share = 1.0 if state == "done" else min(1.0, job.done / total) if total else 0.0
    figure = f"{int(100 * share)}%" if total or state == "done" else ""
    return (
        f'<div class="sk-ram"><div class="sk-split"><div class="sk-cut" title="{name}">'
        f'<span class="sk-big">{figure}</span> <b>{name}</b></div>'
        '<div class="sk-dim"><b>streamkit</b></div></div>'
        f"{render.bar([(share, _COLOURS.get(state, render.CACHE))], 1)}"
        f'<div class="sk-split sk-dim"><span>{_amount(job)}</span>'
        f"<span>{_status(job, state)}</span></div></div>"
    )


def _alarm(job: BackgroundDownload) -> str:
    error = _trouble(job)
    return f'<div class="sk-note sk-alarm">{escape(error)}</div>' if error else ""
