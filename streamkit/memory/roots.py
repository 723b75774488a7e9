"""Where a notebook's values hang: its variables, and what libraries keep without being asked."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import NamedTuple

import numpy as np

from streamkit.memory import ipython
from streamkit.memory.sizing.buffers import is_subclass, is_tensor, no_overrides

FIGURES, TRACEBACK = "open matplotlib figures", "the last traceback"
_RELEASE = "sk.release() clears it"


class Root(NamedTuple):
    """`drop` lets go of it, where that can be done. `advice` says how to in code."""

    value: object
    drop: Callable[[], object] | None = None
    advice: str = ""


def find_roots(frames: Iterable[FrameType]) -> dict[str, Root]:
    """In the order in which they are charged for what they share."""
    space = ipython.namespace()
    variables = {
        name: Root(value, functools.partial(space.pop, name))
        for name, value in ipython.user_variables().items()
    }
    local = {
        f"{name} in {frame.f_code.co_name}()": Root(value)
        for frame in frames
        for name, value in _locals(frame).items()
    }
    history = {
        name: Root(one, ipython.clear_outputs, _RELEASE) for name, one in ipython.outputs().items()
    }
    failure = {TRACEBACK: Root(ipython.last_failure(), ipython.clear_tracebacks, _RELEASE)}
    return _figures() | _ranked(variables) | _ranked(local) | history | failure


def calling_function() -> list[FrameType]:
    """The frame that called streamkit, if it is a function's: folds often run inside one."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("streamkit."):
        frame = frame.f_back
    return [frame] if frame else []


def _locals(frame: FrameType) -> dict[str, object]:
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # a module's or a cell's
        return {}
    snapshot = frame.f_locals
    values = dict(snapshot)
    if type(snapshot) is dict:  # before Python 3.13 the frame keeps this copy, and all in it
        snapshot.clear()
    return values


def _ranked(roots: dict[str, Root]) -> dict[str, Root]:
    return dict(sorted(roots.items(), key=lambda item: _rank(item[1].value)))


def _rank(value: object) -> int:
    """A model before its optimiser, and an array before its views and the lists that it is in."""
    kind = type(value)
    if is_subclass(kind, "torch.nn", "Module"):
        return 0
    if issubclass(kind, np.ndarray):
        return 1 if np.ndarray.base.__get__(value) is None else 3
    if is_tensor(kind):
        with no_overrides():
            return 2 if sys.modules["torch"].Tensor._base.__get__(value) is None else 3  # noqa: SLF001
    if is_subclass(kind, "torch.optim", "Optimizer"):
        return 5
    is_scheduler = is_subclass(kind, "torch.optim.lr_scheduler", "LRScheduler")
    return 6 if is_scheduler else 4


def _figures() -> dict[str, Root]:
    """First of all, since deleting a variable does not close its figure."""
    if (pyplot := sys.modules.get("matplotlib.pyplot")) is None or not hasattr(pyplot, "close"):
        return {}
    # The public way to a figure, plt.figure(number), would make it the current one.
    managers = sys.modules["matplotlib._pylab_helpers"].Gcf.get_all_fig_managers()
    close = functools.partial(pyplot.close, "all")
    return {FIGURES: Root(managers, close, "call plt.close(figure) once each is saved")}
