"""Giving memory back to the operating system, and measuring how much came back."""

import ctypes
import gc
import sys
from dataclasses import dataclass

from streamkit.memory import gpu, ipython, registry, system
from streamkit.memory.ledger import PREFETCH
from streamkit.memory.variables import Variable, find_variables
from streamkit.util import markup
from streamkit.util.units import format_size


@dataclass(frozen=True, repr=False)
class Released:
    """The bytes that came back, as measured, and the variables that still hold large objects."""

    ram: int
    gpu: int
    holders: list[Variable]

    def __repr__(self) -> str:
        text = f"Released {format_size(self.ram)} of RAM and {format_size(self.gpu)} of GPU memory."
        if self.holders:
            text += f" Still held by: {', '.join(map(str, self.holders[:5]))}."
        return text

    def _repr_html_(self) -> str:
        facts = [("RAM", format_size(self.ram)), ("GPU", format_size(self.gpu))]
        facts += [("still held by", str(holder)) for holder in self.holders[:8]]
        return markup.card("Released", facts)


def release(cache: bool = True, *, history: bool = True) -> Released:
    """Free what streamkit, IPython and torch hold. Datasets and loaders keep working.

    Your variables are never deleted. The result has ``ram`` and ``gpu``, the bytes that came back
    by the system's count, and ``holders``, the variables that still hold large objects, each with
    ``name``, ``ram`` and ``gpu``.

    Args:
        cache: Drop decoded samples from RAM. The disk cache stays.
        history: Clear IPython's cell results (``Out``, ``_``) and the last error's traceback,
            after which ``%debug`` has nothing to show.

    Example::

        del model
        print(sk.release())
    """
    ram, reserved = process_bytes(), gpu.reserved()
    for holder in [*registry.running, *registry.holders]:  # a stopped pass leaves its workers idle
        if holder.kind == PREFETCH:
            holder.release()
    if cache:
        drop_caches()
    if history:
        ipython.clear_outputs()
        ipython.clear_tracebacks()
    gc.collect()
    gpu.empty_caches()
    trim_heap()
    ram, reserved = max(0, ram - process_bytes()), max(0, reserved - gpu.reserved())
    registry.mark("release", format_size(ram + reserved))
    return Released(ram, reserved, find_variables())


def drop_caches() -> None:
    for cache in registry.caches():
        cache.release()


def process_bytes() -> int:
    """RAM of this process, its workers and its caches, by the system's count."""
    return system.process_bytes(sum(holder.shared_bytes for holder in registry.holders))


def trim_heap() -> None:
    """Have glibc return the freed blocks that it keeps. Other allocators have no such call."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
