"""Naming the variables that hold the memory."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import NamedTuple

from streamkit.memory.roots import Root, find_roots
from streamkit.memory.sizing.contents import mapping_of
from streamkit.memory.sizing.walk import Account, charge
from streamkit.util.units import format_size

SMALLEST = 8 << 20
LEAST_GROWTH_SHOWN = 1 << 20
_GRAPHS = (
    "it keeps autograd graphs: store loss.item() or .detach(), and validate in torch.no_grad()"
)
_NUMBERS = "each Python number takes 32 bytes or more: keep arrays, without .tolist()"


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


class Scan(NamedTuple):
    """`sizes` has every variable and path with all that is inside it, however small."""

    holders: list[Variable]
    places: dict[str, Place]
    sizes: dict[str, Size]
    total: Size


def scan(frames: Iterable[FrameType] = (), before: Mapping[str, Size] | None = None) -> Scan:
    """The notebook or script, and the locals of `frames`. Growth is counted from `before`."""
    roots = find_roots(frames)
    accounts = charge({name: root.value for name, root in roots.items()})
    sizes: dict[str, Size] = {}
    totals = [_add_up(account, sizes) for account in accounts]
    holders, places = [], {}
    for listed in (one for account in accounts for one in _large_parts(account)):
        growth = 0
        if before is not None:
            growth = sum(sizes[listed.name]) - sum(before.get(listed.name, Size()))
        ram, gpu = round(listed.ram), round(listed.gpu)
        advice = _advice(listed, roots[listed.variable])
        holders.append(Variable(listed.name, listed.kind, ram, gpu, growth, advice))
        places[listed.name] = Place(listed.variable, listed.keys, listed.identity)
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
    value, parent = root.value, None
    for key in place.keys:
        parent = mapping_of(value)
        value = None if parent is None else dict.get(parent, key)
    if id(value) != place.identity:
        return False
    if parent is None:
        root.drop()
    else:
        del parent[place.keys[-1]]
    return True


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


def _advice(account: Account, root: Root) -> str:
    half = (account.ram + account.gpu) / 2
    notes = [
        root.advice,
        _GRAPHS * (account.in_graphs > half),
        _NUMBERS * (account.in_numbers > half),
    ]
    if account.sharers:
        notes.append(f"shared with {', '.join(sorted(account.sharers)[:4])}")
    return "; ".join(filter(None, notes))
