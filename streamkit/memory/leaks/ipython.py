"""What IPython keeps alive behind the user's back, and how to let go of it."""

import re
import sys
from collections.abc import Collection
from typing import Any

# IPython's shell or None. Its attributes differ between versions, and it may not be installed.
Shell = Any

_RECENT = ("_", "__", "___")


def shell() -> Shell:
    """The running IPython shell, or None. It does not import IPython."""
    get = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get() if get else None


def namespace() -> dict[str, object]:
    """The notebook's or script's globals."""
    return ipython.user_ns if (ipython := shell()) else vars(sys.modules["__main__"])


def outputs() -> dict[str, object]:
    """The cell results that IPython keeps, by name."""
    if (ipython := shell()) is None:
        return {}
    numbered = {f"Out[{at}]": one for at, one in ipython.history_manager.output_hist.items()}
    return numbered | {name: getattr(ipython.displayhook, name, "") for name in _RECENT}


def last_failure() -> list[object]:
    """What keeps the last error's frames, and with them every local."""
    kept = [vars(sys).get(name) for name in ("last_value", "last_traceback")]
    return [*kept, getattr(ipython.InteractiveTB, "tb", None)] if (ipython := shell()) else kept


def user_variables() -> dict[str, object]:
    """The notebook's or script's global variables, without those that IPython made."""
    ipython = shell()
    space = dict(namespace())
    hidden = ipython.user_ns_hidden if ipython else {}
    return {
        name: value
        for name, value in space.items()
        if not (name in hidden and hidden[name] is value) and not name.startswith("__")
    }


def latest_cell() -> str:
    """The text of the cell that is running, or that ran last."""
    return str(ipython.history_manager.input_hist_raw[-1]) if (ipython := shell()) else ""


def clear_outputs(identities: Collection[int]) -> None:
    """Forget the cell results with these ids: in ``Out``, ``_``, ``_7`` and their hidden copies.

    IPython's own flush leaves the hidden copies, and overwrites a user's own ``_``.
    """
    ipython = shell()
    space, hidden, hook = ipython.user_ns, ipython.user_ns_hidden, ipython.displayhook
    outputs = ipython.history_manager.output_hist
    for name in [name for name in list(hidden) if re.fullmatch(r"_\d+", name)]:
        if id(hidden[name]) in identities and hidden.pop(name) is space.get(name):
            space.pop(name, None)
    for name in _RECENT:
        if id(recent := getattr(hook, name, None)) in identities:
            # Each goes back to its starting value everywhere, or IPython stops updating them.
            for names in (space, hidden):
                if names.get(name) is recent:
                    names[name] = ""
            setattr(hook, name, "")
    for number in [number for number, value in outputs.items() if id(value) in identities]:
        del outputs[number]
    if ipython.last_execution_result is not None:
        ipython.last_execution_result.result = None
    colab = sys.modules.get("google.colab._interactive_table_hint_button")
    if isinstance(frames := getattr(colab, "_last_noninteractive_df", None), dict):
        frames.clear()


def clear_tracebacks() -> None:
    """Forget the last error, whose frames hold every local. ``%debug`` no longer works for it."""
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)
    if (ipython := shell()) is None:
        return
    ipython.InteractiveTB.tb = None
    if (result := ipython.last_execution_result) is not None:
        result.error_in_exec = result.error_before_exec = None
