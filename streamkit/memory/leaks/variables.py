"""Naming the variables that hold the memory."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

from streamkit.memory.budget import system
from streamkit.memory.leaks.contents import mapping_of
from streamkit.memory.leaks.roots import (
    EMPTIABLE,
    LRU_CACHE,
    Root,
    find_roots,
    names_in_running_code,
    running_frames,
)
from streamkit.memory.leaks.walk import Account, charge
from streamkit.util.text import format_size

SMALLEST = 8 << 20
LEAST_GROWTH_SHOWN = 1 << 20
_GRAPHS = (
    "it keeps autograd graphs: store loss.item() or .detach(), and validate in torch.no_grad()"
)
_NUMBERS = "each Python number takes 32 bytes or more: keep arrays, without .tolist()"
_REMEMBERS = "lru_cache has no limit in bytes: @sk.cached keeps to the budget"
_IN_WORKERS = (
    "each worker fills its own copy of a cache in the Dataset, and copies the Python lists and "
    "dicts that it reads: use sk.CachedDataset, and keep paths and labels in NumPy arrays"
)
WORKERS = "worker processes"
# Two workers take about half of this just by running.
_LEAST_IN_WORKERS = 96 << 20


@dataclass(frozen=True)
class Variable:
    """A variable or a path into one, and the bytes that it holds.

    `growth` is the bytes gained since the previous release, and `advice` what to do about it.
    """

    name: str
    kind: str
    ram: int
    gpu: int
    growth: int = 0
    advice: str = ""

    def __str__(self) -> str:
        places = ((self.ram, ""), (self.gpu, " on GPU"))
        sizes = " + ".join(format_size(size) + where for size, where in places if size)
        grown = f", up {format_size(self.growth)}" if self.growth >= LEAST_GROWTH_SHOWN else ""
        advice = f"; {self.advice}" if self.advice else ""
        return f"{self.name} ({self.kind}, {sizes}{grown}{advice})"


class Size(NamedTuple):
    ram: int = 0
    gpu: int = 0


class Place(NamedTuple):
    """Where a value lay when it was found. It does not keep the value alive."""

    variable: str
    keys: tuple[object, ...]
    identity: int
    is_local: bool
    can_be_deleted: bool
    can_be_emptied: bool


class Scan(NamedTuple):
    """`sizes` has every variable and path with all that is inside it, however small."""

    holders: list[Variable]
    places: dict[str, Place]
    sizes: dict[str, Size]
    total: Size


def scan(
    frames: Iterable[FrameType] | None = None,
    before: Mapping[str, Size] | None = None,
    graphs: bool = True,
) -> Scan:
    """The notebook or script, its workers, and the locals of `frames` or of all that is running.

    Growth is counted from `before`. `graphs` is as for `charge`.
    """
    roots = find_roots(running_frames() if frames is None else frames)
    scopes = {name: root.scope for name, root in roots.items()}
    accounts = charge({name: root.value for name, root in roots.items()}, scopes, graphs)
    if (in_workers := system.worker_bytes()) >= _LEAST_IN_WORKERS:
        roots[WORKERS] = Root(None, advice=_IN_WORKERS)
        accounts.append(Account(WORKERS, WORKERS, "processes", id(None), ram=in_workers))
    sizes: dict[str, Size] = {}
    totals = [_add_up(account, sizes) for account in accounts]
    holders, places = [], {}
    for listed in (one for account in accounts for one in _large_parts(account)):
        growth = 0
        if before is not None:
            growth = sum(sizes[listed.name]) - sum(before.get(listed.name, Size()))
        ram, gpu = round(listed.ram), round(listed.gpu)
        root = roots[listed.variable]
        kind = type(_follow(root, listed.keys)[0])
        advice = _advice(listed, root, kind)
        holders.append(Variable(listed.name, listed.kind, ram, gpu, growth, advice))
        places[listed.name] = Place(
            listed.variable,
            listed.keys,
            listed.identity,
            is_local=bool(root.scope),
            can_be_deleted=root.drop is not None,
            can_be_emptied=not root.advice and (kind is LRU_CACHE or issubclass(kind, EMPTIABLE)),
        )
    holders.sort(key=lambda holder: -holder.ram - holder.gpu)
    return Scan(holders, places, sizes, Size(*map(sum, zip(*totals, strict=True))))


def delete(place: Place) -> bool:
    """False if it is no longer what lies there."""
    root = find_roots(()).get(place.variable)
    if root is None or root.drop is None:
        return False
    if root.advice:  # a library's, which is cleared whole
        root.drop()
        return True
    value, parent = _follow(root, place.keys)
    if id(value) != place.identity:
        return False
    if parent is None:
        root.drop()
    else:
        del parent[place.keys[-1]]
    return True


def empty(place: Place) -> bool:
    """Empty it in place, so that code that uses it runs on. False if it no longer lies there."""
    root = find_roots(running_frames()).get(place.variable, Root(None))
    value, _ = _follow(root, place.keys)
    if not place.can_be_emptied or id(value) != place.identity:
        return False
    if type(value) is LRU_CACHE:
        value.cache_clear()
    else:
        value.clear()
    return True


def is_in_use(place: Place) -> bool:
    """Whether it is a local, or code that is running may name its variable."""
    return place.is_local or place.variable in names_in_running_code()


def _follow(root: Root, keys: tuple[object, ...]) -> tuple[Any, dict[object, object] | None]:
    """What lies at these keys, or None, and the dict that holds it."""
    value, parent = root.value, None
    for key in keys:
        parent = mapping_of(value)
        value = None if parent is None else dict.get(parent, key)
    return value, parent


def _add_up(account: Account, sizes: dict[str, Size]) -> Size:
    parts = [_add_up(part, sizes) for part in account.parts]
    ram = round(account.ram) + sum(part.ram for part in parts)
    sizes[account.name] = Size(ram, round(account.gpu) + sum(part.gpu for part in parts))
    return sizes[account.name]


def _large_parts(account: Account) -> Iterator[Account]:
    """The deepest paths that are large by themselves. What is left over goes to their parent."""
    for part in account.parts:
        part.sharers |= account.sharers
        yield from _large_parts(part)
        if part.ram + part.gpu < SMALLEST:
            account.ram += part.ram
            account.gpu += part.gpu
            account.in_graphs += part.in_graphs
            account.in_numbers += part.in_numbers
    if account.ram + account.gpu >= SMALLEST:
        yield account


def _advice(account: Account, root: Root, kind: type) -> str:
    half = (account.ram + account.gpu) / 2
    notes = [root.advice]
    if kind is LRU_CACHE:
        notes.append(_REMEMBERS)
    if account.in_graphs > half:
        notes.append(_GRAPHS)
    if account.in_numbers > half:
        notes.append(_NUMBERS)
    if account.sharers:
        notes.append(f"shared with {', '.join(sorted(account.sharers)[:4])}")
    return "; ".join(filter(None, notes))
