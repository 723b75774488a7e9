"""Choosing where an interrupt lands.

Python raises ``KeyboardInterrupt`` between any two instructions of the main thread, even between
taking a lock and the ``try`` that would free it. So code that holds locks, threads or processes is
`shielded`, and within it only what may take long, and unwinds safely, is `exposed`.

It can also land just before a ``with`` block's clean-up, which is then left undone. So a block that
must put something back is written ``with shielded(), putting_back(), exposed():``.
"""

import _thread
import contextlib
import functools
import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

Handler = Callable[[int, FrameType | None], object]

# A second interrupt, this many seconds after one that is still waiting, lands wherever it falls.
_INSISTING = 1.0
# An error shuts an `exposed` block for this long, for it may have kept the block from ending.
_UNWINDING = 0.01
# An interrupt that a finalizer has swallowed is sent again after this long, when that has ended.
_RESENDING = 0.02

_ALWAYS, _NEVER = -math.inf, math.inf


class _Shield:
    """The handler of SIGINT, for as long as the outermost `shielded` block lasts."""

    def __init__(self, inner: Handler) -> None:
        self.inner = inner
        self.opens_at = _NEVER
        self.has_ended = False
        self.waiting: list[Callable[[], object]] = []
        self._since = math.inf

    @property
    def is_open(self) -> bool:
        return time.monotonic() > self.opens_at

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # First, since what follows one that raises is dropped.
        self.waiting.insert(0, functools.partial(self.inner, number, frame))
        self._since = min(self._since, time.monotonic())
        # A handler that the user's code has set meanwhile may call this one ever after.
        if self.is_open or self.has_ended or time.monotonic() - self._since > _INSISTING:
            self.flush()

    def offer(self, action: Callable[[], object]) -> None:
        self.waiting.append(action)
        if self.is_open:
            self.flush()

    def flush(self) -> None:
        before, self.opens_at = self.opens_at, _NEVER
        waiting, self.waiting, self._since = self.waiting, [], math.inf
        try:
            for action in waiting:
                action()
        except BaseException:
            self.opens_at = max(before, time.monotonic() + _UNWINDING)
            raise
        self.opens_at = before


_shield: _Shield | None = None


@contextlib.contextmanager
def shielded() -> Iterator[None]:
    """Hold back an interrupt until the block ends, or reaches `exposed` or `deliver`."""
    global _shield
    if sys.is_finalizing() or not in_main_thread():
        yield
    elif (outer := _shield) is not None:
        before, outer.opens_at = outer.opens_at, _NEVER
        try:
            yield
        finally:
            outer.opens_at = before
            if outer.waiting and outer.is_open:
                outer.flush()
    elif callable(inner := signal.getsignal(signal.SIGINT)):
        _resend_swallowed_interrupts()
        shield = _Shield(inner)
        try:
            _shield = shield  # around the handler's whole time, or the guard could cut in
            signal.signal(signal.SIGINT, shield)
            yield
        finally:
            try:
                if (replaced := signal.signal(signal.SIGINT, inner)) is not shield:
                    signal.signal(signal.SIGINT, replaced)  # the user's code has set its own
            finally:
                _shield, shield.has_ended = None, True
            shield.flush()
    else:
        yield


class exposed:
    """Let an interrupt land anywhere in the block. Never put a generator's ``yield`` in one."""

    def __enter__(self) -> None:
        self._shield = shield = _shield if _shield is not None and in_main_thread() else None
        if shield is not None:
            self._before = shield.opens_at
            deliver()
            shield.opens_at = _ALWAYS

    def __exit__(self, *exception: object) -> None:
        if self._shield is not None:
            self._shield.opens_at = self._before


def deliver() -> None:
    """Raise the interrupt that is being held back, if there is one."""
    if _shield is not None and is_waiting():
        _shield.flush()


def is_waiting() -> bool:
    return _shield is not None and bool(_shield.waiting) and in_main_thread()


def when_exposed(action: Callable[[], object]) -> None:
    """For the handlers of other signals that raise: hold `action` back as an interrupt would be."""
    if _shield is None:
        action()
    else:
        _shield.offer(action)


def in_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


@functools.cache
def _resend_swallowed_interrupts() -> None:
    """Python only prints an exception from a finalizer or a fork's hook, and carries on."""
    earlier = sys.unraisablehook

    def hook(unraisable: "sys.UnraisableHookArgs") -> None:
        if unraisable.exc_type is KeyboardInterrupt and in_main_thread():
            with contextlib.suppress(RuntimeError):  # no thread starts while Python exits
                threading.Timer(_RESENDING, _interrupt_main_thread).start()
                return
        earlier(unraisable)

    sys.unraisablehook = hook


def _interrupt_main_thread() -> None:
    if hasattr(signal, "pthread_kill"):  # which also ends a wait
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    else:
        _thread.interrupt_main()
