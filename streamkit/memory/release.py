"""Giving memory back to the operating system, and measuring how much came back."""

import gc
import sys
from dataclasses import dataclass

from streamkit.memory.budget import gpu, registry, shared, system
from streamkit.memory.budget.ledger import PREFETCH
from streamkit.memory.leaks import ipython
from streamkit.memory.leaks.roots import clear_large_outputs
from streamkit.memory.leaks.variables import Scan, Size, Variable, scan
from streamkit.util import markup
from streamkit.util.concurrency import interrupts
from streamkit.util.text import format_size

# What each variable held at the previous release.
_sizes_then: dict[str, Size] | None = None


@dataclass(frozen=True, repr=False)
class Released:
    """The bytes that came back, as measured, and the variables that still hold large objects."""

    ram: int
    gpu: int
    holders: list[Variable]
    _unexplained: Size = Size()

    def __repr__(self) -> str:
        text = in_words(Size(self.ram, self.gpu))
        if self.holders:
            text += f" Still held by: {', '.join(map(str, self.holders[:5]))}."
        return f"{text} In no variable: {in_no_variable(self._unexplained)}."

    def _repr_html_(self) -> str:
        facts = [("RAM", format_size(self.ram)), ("GPU", format_size(self.gpu))]
        facts += [("still held by", str(holder)) for holder in self.holders[:8]]
        facts.append(("in no variable", in_no_variable(self._unexplained)))
        return markup.card("Released", facts)


def release(cache: bool = True, *, history: bool = True) -> Released:
    """Free what streamkit, IPython and torch hold. Datasets and loaders keep working.

    Your variables are never deleted. The result has ``ram`` and ``gpu``, the bytes that came back
    by the system's count, and ``holders``, the variables that still hold large objects, each with
    ``name``, ``ram``, ``gpu``, ``growth`` since the previous release, and ``advice``.

    Args:
        cache: Drop decoded samples from RAM. The disk cache stays.
        history: Clear IPython's large cell results (``Out``, ``_``) and the last error's
            traceback, after which ``%debug`` has nothing to show.

    Example::

        del model
        print(sk.release())
    """
    return release_and_scan(cache, history)[0]


def release_and_scan(cache: bool, history: bool) -> tuple[Released, Scan]:
    global _sizes_then
    before = in_use()
    _drop_prefetch()
    if cache:
        drop_caches()
    if history:
        clear_large_outputs()
        ipython.clear_tracebacks()
    freed = give_back(before)
    found = scan_now()
    _sizes_then = found.sizes
    return Released(*freed, found.holders, unexplained_by(found)), found


def release_caches(only: registry.Holder | None = None) -> int:
    """Drop what the budget covers, or `only` one cache, and say how much RAM came back.

    Collecting garbage would take some of it again: it copies what forked workers share with us.
    """
    before = process_bytes()
    if only is None:
        _drop_prefetch()
        drop_caches()
        system.trim_heap()
    else:
        only.release()
    freed = max(0, before - process_bytes())
    registry.mark("release", format_size(freed))
    return freed


@interrupts.shielded()
def _drop_prefetch() -> None:
    for holder in [*registry.running, *registry.holders]:
        if holder.kind == PREFETCH:
            holder.release()


def in_use() -> Size:
    on_gpu = gpu.reserved()  # first, for asking may load a library into RAM
    return Size(process_bytes(), on_gpu)


def give_back(before: Size) -> Size:
    """Return to the system what nothing refers to. Says how much less is in use than `before`."""
    with interrupts.shielded():  # or one would cut a finalizer short
        gc.collect()
    gpu.empty_caches()
    if pool := getattr(sys.modules.get("pyarrow"), "default_memory_pool", None):
        pool().release_unused()  # pandas keeps its text there
    system.trim_heap()
    freed = Size(*(max(0, then - now) for then, now in zip(before, in_use(), strict=True)))
    registry.mark("release", format_size(sum(freed)))
    return freed


def scan_now() -> Scan:
    """Without a release, and with growth since the last one."""
    found = scan(before=_sizes_then)
    system.trim_heap()  # of the scan's own lists, which the next reading would count
    return found


def unexplained_by(found: Scan) -> Size:
    ram = bytes_outside_caches() - found.total.ram
    on_gpu = gpu.allocated() - found.total.gpu
    return Size(max(0, ram), max(0, on_gpu))


def in_words(freed: Size) -> str:
    return f"Released {format_size(freed.ram)} of RAM and {format_size(freed.gpu)} of GPU memory."


def in_no_variable(size: Size) -> str:
    on_gpu = f" and {format_size(size.gpu)} on the GPU" if size.gpu else ""
    return f"{format_size(size.ram)} of RAM{on_gpu}, with Python and its libraries"


def bytes_outside_caches() -> int:
    return process_bytes() - shared.bytes_in_slabs()


def drop_caches() -> None:
    for cache in registry.caches():
        cache.release()


def process_bytes() -> int:
    """RAM of this process, its workers and its caches, by the system's count."""
    return system.process_bytes(shared.bytes_in_slabs())
