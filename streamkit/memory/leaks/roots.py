"""Where a notebook's values hang: its variables, and what libraries keep without being asked."""

import collections
import dis
import functools
import inspect
import itertools
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from streamkit.memory.leaks import ipython
from streamkit.memory.leaks.contents import is_subclass, is_tensor, no_overrides
from streamkit.memory.leaks.walk import charge
from streamkit.util.objects import is_library_file, is_the_users_module, subclasses_of

FIGURES, TRACEBACK = "open matplotlib figures", "the last traceback"
LRU_CACHE = type(functools.lru_cache(len))
EMPTIABLE = list, dict, set, collections.deque
_RELEASE = "sk.release() clears it"
_LARGE_OUTPUT = 64 << 10


class Root(NamedTuple):
    """`drop` lets go of it, where that can be done. `advice` says how to in code.

    A local has a `scope`, such as " in train()", which ends its name and those of its parts.
    """

    value: object
    drop: Callable[[], object] | None = None
    advice: str = ""
    scope: str = ""


def find_roots(frames: Iterable[FrameType]) -> dict[str, Root]:
    """In the order in which they are charged for what they share."""
    space = ipython.namespace()
    variables = {
        name: Root(value, functools.partial(space.pop, name))
        for name, value in ipython.user_variables().items()
    }
    local: dict[str, Root] = {}
    for frame in frames:
        scope = f" in {frame.f_code.co_name}()"
        for name, value in _locals(frame).items():
            local.setdefault(name + scope, Root(value, scope=scope))
    history = {
        name: Root(one, clear_large_outputs, _RELEASE) for name, one in ipython.outputs().items()
    }
    failure = {TRACEBACK: Root(ipython.last_failure(), ipython.clear_tracebacks, _RELEASE)}
    return _figures() | _ranked(variables) | _ranked(local) | _on_classes() | history | failure


def running_frames() -> list[FrameType]:
    """The user's frames in the main thread and in this one, outermost first."""
    innermost = sys._current_frames()  # noqa: SLF001 (documented)
    threads = dict.fromkeys([threading.get_ident(), threading.main_thread().ident or 0])
    frames = [
        frame
        for thread in threads
        for frame, _ in traceback.walk_stack(innermost.pop(thread))  # or this frame holds itself
        if not is_library_file(frame.f_code.co_filename)
    ]
    return frames[::-1]


def names_in_running_code() -> set[str]:
    """The globals that the running cell may use, itself or through the user's functions."""
    if not (codes := [frame.f_code for frame in running_frames()]):
        return set()
    members = [value for kind in _users_classes() for value in vars(kind).values()]
    values = [*ipython.user_variables().values(), *members]
    codes += [value.__code__ for value in values if type(value) is FunctionType]
    names = set(re.findall(r"\w+", ipython.latest_cell()))
    while codes:
        code = codes.pop()
        if not is_library_file(code.co_filename):
            names.update(code.co_names)
            codes += [one for one in code.co_consts if type(one) is CodeType]
    return names


def clear_large_outputs() -> None:
    """Forget the cell results that take memory, and leave the others."""
    # What two results share is charged to the first, so the second shows once that has gone.
    while outputs := ipython.outputs():
        accounts = charge(outputs)
        large = {one.identity for one in accounts if one.ram + one.gpu >= _LARGE_OUTPUT}
        ipython.clear_outputs(large)
        if not large:
            return


def _locals(frame: FrameType) -> dict[str, object]:
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # a module's or a cell's
        return {}
    if sys.version_info < (3, 13) and _may_keep_its_locals(frame.f_code):
        return {}  # after ``config = locals()``, looking would change the user's dict
    snapshot = frame.f_locals
    values = dict(snapshot)
    # Before Python 3.13 the frame keeps this copy, and all in it. But a tracer, such as a
    # debugger, writes the copy back into the frame, from the moment that it is entered.
    may_be_traced = frame.f_trace is not None or frame.f_lineno == frame.f_code.co_firstlineno
    if type(snapshot) is dict and not may_be_traced:
        snapshot.clear()
    return values


@functools.lru_cache(256)
def _may_keep_its_locals(code: CodeType) -> bool:
    instructions = [one for one in dis.get_instructions(code) if one.opname != "PUSH_NULL"]
    for one, following in itertools.pairwise(instructions):
        if one.opname == "LOAD_GLOBAL":
            has_no_argument = "CALL" in following.opname
            if one.argval in ("locals", "exec") or (one.argval == "vars" and has_no_argument):
                return True
    return False


def _users_classes() -> list[type]:
    modules = {
        name
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and is_the_users_module(module)
    }
    homes = [(kind, vars(kind).get("__module__")) for kind in subclasses_of([object])]
    return [kind for kind, home in homes if type(home) is str and home in modules]


def _on_classes() -> dict[str, Root]:
    """What the user's classes keep for all their instances, even once they are defined again."""
    roots: dict[str, Root] = {}
    for kind in sorted(_users_classes(), key=id):
        for name, value in list(vars(kind).items()):
            value = value.__func__ if type(value) in (staticmethod, classmethod) else value
            is_data = issubclass(type(value), (*EMPTIABLE, np.ndarray)) or is_tensor(type(value))
            if type(value) is LRU_CACHE or (is_data and not name.startswith("__")):
                title = f"{kind.__name__}.{name}"
                while title in roots:
                    title += " (another)"
                roots[title] = Root(value)
    return roots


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
    pyplot: Any = sys.modules.get("matplotlib.pyplot")
    # The public way to a figure, plt.figure(number), would make it the current one.
    helpers = sys.modules.get("matplotlib._pylab_helpers")
    if helpers is None or not hasattr(pyplot, "close"):
        return {}
    managers = helpers.Gcf.get_all_fig_managers()
    close = functools.partial(pyplot.close, "all")
    return {FIGURES: Root(managers, close, "call plt.close(figure) once each is saved")}
