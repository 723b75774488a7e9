"""Charging everything that can be reached to the first account that reaches it.

The walk goes level by level. Where a level has too many objects, a few stand for the rest, each
with a *weight*.
"""

import contextlib
import gc
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from streamkit.memory.leaks import sampling
from streamkit.memory.leaks.contents import (
    LARGE,
    Buffer,
    Claims,
    Reader,
    is_tensor,
    named_parts,
    no_overrides,
    reader_for,
)
from streamkit.memory.leaks.graphs import GraphWalk

# About a third of a second's worth. Accounts that come after it is spent still get the least quota.
_VISITS = 80_000
# How many objects of one level are looked at.
_LEAST_QUOTA, _MOST_QUOTA = 6, 4000
_LEVELS_OF_QUOTA = 16
# A container up to this long is more likely a record than a series, so it is not sampled.
_RECORD = 24
_DEEPEST_PATH = 3
# More references than this to an object with parts come from its siblings, and not from its parts.
_OWN_REFERENCES = 8


@dataclass(eq=False)
class Account:
    """The bytes charged to one variable or path, without those of its `parts`.

    Attributes:
        keys: What leads to it from its variable.
        in_graphs: How many of the bytes are autograd's.
        in_numbers: How many are Python's floats and ints.
        sharers: The variables that also reach something large in it.
    """

    variable: str
    name: str
    kind: str
    identity: int
    keys: tuple[object, ...] = ()
    ram: float = 0
    gpu: float = 0
    in_graphs: float = 0
    in_numbers: float = 0
    sharers: set[str] = field(default_factory=set)
    parts: list["Account"] = field(default_factory=list)


class _Opened(NamedTuple):
    children: Sequence[object]
    weight: float
    is_a_copy: bool

    def child(self, position: int, more: float = 1) -> tuple[object, float]:
        """With its weight. One that many refer to stands for fewer: a million of one is one."""
        references = sys.getrefcount(self.children[position]) - 1 - self.is_a_copy
        child, weight = self.children[position], self.weight * more
        if references > _OWN_REFERENCES or not gc.is_tracked(child) or is_tensor(type(child)):
            weight = max(1, weight / max(1, references))
        return child, weight


def charge(
    values: dict[str, object], scopes: Mapping[str, str] | None = None, graphs: bool = True
) -> list[Account]:
    """An account for each value. What several reach goes to the earliest, and graphs come last.

    With `scopes`, which has the `Root.scope` of each, the values' parts get accounts too.
    Autograd's `graphs` must be left out while another thread may be running ``backward``.
    """
    with no_overrides():
        return _Walk(scopes).run(values, graphs)


def ram_held_by(value: object) -> int:
    (account,) = charge({"": value})
    return round(account.ram)


class _Walk:
    def __init__(self, scopes: Mapping[str, str] | None) -> None:
        self._scopes = scopes
        self._seen: dict[int, Account] = {}
        self._held: list[object] = []  # so that no id is used again
        self._claims = Claims[Account]()
        self._readers: dict[int, Reader | None] = {}
        self._graphs: dict[Account, list[tuple[object, float]]] = {}
        self._visits = 0
        self._accounts_left = 0

    def run(self, values: dict[str, object], with_graphs: bool) -> list[Account]:
        accounts = [
            Account(name, name, type(one).__name__, id(one)) for name, one in values.items()
        ]
        self._accounts_left = len(accounts)
        for account, value in zip(accounts, values.values(), strict=True):
            self._fill(account, value)
        graphs = GraphWalk()
        for account, own in self._graphs.items() if with_graphs else ():
            kept, before = graphs.kept_by(own), account.ram + account.gpu
            account.ram += kept.nodes
            for buffer, weight in kept.buffers:
                self._charge(account, buffer, weight, tells_the_owner=False)
            account.in_graphs = account.ram + account.gpu - before
        return accounts

    def _fill(self, account: Account, value: object) -> None:
        share = (_VISITS - self._visits) / (4 * max(1, self._accounts_left) ** 0.75)
        quota = int(min(_MOST_QUOTA, max(_LEAST_QUOTA, share)))
        self._accounts_left -= 1
        if (opened := self._visit(account, value, 1)) is None:
            return
        self._fill_parts(account, value)
        level, last_visit = [opened], self._visits + _LEVELS_OF_QUOTA * quota
        while level and self._visits < last_visit:
            level = [
                deeper
                for child, weight in self._stand_ins(level, quota)
                if (deeper := self._visit(account, child, weight))
            ]

    def _fill_parts(self, account: Account, value: object) -> None:
        if not self._scopes or len(account.keys) == _DEEPEST_PATH or self._visits > _VISITS / 2:
            return
        parts = named_parts(value)
        self._accounts_left += len(parts)
        scope = self._scopes[account.variable]
        for spelling, (key, part) in parts.items():
            name, keys = account.name.removesuffix(scope) + spelling + scope, (*account.keys, key)
            account.parts.append(
                Account(account.variable, name, type(part).__name__, id(part), keys)
            )
            self._fill(account.parts[-1], part)

    def _visit(self, account: Account, value: object, weight: float) -> _Opened | None:
        """Charge an object's own bytes, if it is new. Gives its children, if it has any."""
        self._visits += 1
        if (owner := self._seen.get(id(value))) is not None:
            if owner.variable != account.variable and self._is_large(owner, value):
                owner.sharers.add(account.variable)
            return None
        if (read := self._reader(kind := type(value))) is None:
            return None
        self._seen[id(value)] = account
        self._held.append(value)
        try:
            size, children, buffers, graph = read(value)
        except (AttributeError, RuntimeError, TypeError, ValueError):  # half made, or closed
            return None
        account.ram += size * weight
        if kind is float or kind is int:
            account.in_numbers += size * weight
        for buffer in buffers:
            self._charge(account, buffer, max(1, weight / buffer.sharers))
        if graph is not None:
            self._graphs.setdefault(account, []).append((graph, weight))
        return _Opened(children, weight, children is not value) if children else None

    def _reader(self, kind: type) -> Reader | None:
        if id(kind) not in self._readers:
            self._readers[id(kind)] = reader_for(kind)
        return self._readers[id(kind)]

    def _is_large(self, owner: Account, value: object) -> bool:
        if owner.identity == id(value):
            return True
        if is_tensor(kind := type(value)):
            return bool(sys.modules["torch"].Tensor.numel(value) >= LARGE // 4)
        return issubclass(kind, np.ndarray) and np.ndarray.nbytes.__get__(value) >= LARGE

    def _charge(
        self, account: Account, buffer: Buffer, weight: float, tells_the_owner: bool = True
    ) -> None:
        if (owner := self._claims.claim(buffer, account)) is None:
            account.gpu += buffer.size * weight * buffer.on_gpu
            account.ram += buffer.size * weight * (not buffer.on_gpu)
        elif tells_the_owner and buffer.size >= LARGE and owner.variable != account.variable:
            owner.sharers.add(account.variable)

    def _stand_ins(self, level: list[_Opened], quota: int) -> list[tuple[object, float]]:
        """The children of a level, or some that stand for them."""
        total = sum(len(one.children) for one in level)
        if total > 4 * quota and len(level) > (most := max(2, quota // 6)):
            importance = np.array([len(one.children) * one.weight for one in level])
            picked = zip(*sampling.pick(importance, most), strict=True)
            level = [level[at]._replace(weight=level[at].weight * more) for at, more in picked]
            total = sum(len(one.children) for one in level)
        found: list[tuple[object, float]] = []
        for opened in level:
            length = len(opened.children)
            count = max(min(_RECORD, quota), length * quota // total)
            with contextlib.suppress(IndexError, ValueError):  # another thread has changed it
                if length > count and total > quota:
                    found += map(opened.child, *sampling.pick_among(opened.children, count))
                elif opened.weight > 1:
                    found += map(opened.child, range(length))
                else:
                    found += [(child, 1) for child in opened.children]
        return found
