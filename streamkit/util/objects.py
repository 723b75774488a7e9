"""Finding objects by their class, without importing the library that defines it."""

import gc
import itertools
from collections.abc import Iterable


def is_from(package: str, value: object) -> bool:
    """Whether `value` is of a class of `package`, or of a subclass."""
    return any(kind.__module__.startswith(f"{package}.") for kind in type(value).__mro__)


def class_in(package: str, value: object) -> str:
    """The name of the value's class if `package` itself defines it, and otherwise ""."""
    kind = type(value)
    return kind.__name__ if kind.__module__.startswith(f"{package}.") else ""


def live_instances(bases: Iterable[type]) -> list[object]:
    """Every instance of these classes in the process, however it is referred to.

    This takes about a tenth of a second. It does not see what ``gc.freeze`` has set aside.
    """
    kinds: set[type] = set()
    pending = list(bases)
    while pending:
        kinds.add(kind := pending.pop())
        pending += type.__subclasses__(kind)
    if not kinds:
        return []
    objects = gc.get_objects()
    wanted = map(set(map(id, kinds)).__contains__, map(id, map(type, objects)))
    return list(itertools.compress(objects, wanted))
