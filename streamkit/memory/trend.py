"""Noticing that memory keeps rising in the running cell, whatever its loop, and saying why."""

import collections
import sys
import time
from dataclasses import dataclass

from streamkit.memory import growth
from streamkit.memory.budget import registry, system
from streamkit.memory.budget.shared import bytes_in_slabs
from streamkit.memory.growth import LEAST_RISE, MOST_RISES, SURE_RISE
from streamkit.memory.leaks.variables import WORKERS, Scan, Size, scan
from streamkit.memory.usage import Usage
from streamkit.util.concurrency.interrupts import in_main_thread
from streamkit.util.text import format_size

# Scans take at most this share of a run, after a first allowance in seconds.
_SHARE_OF_TIME, _ALLOWANCE = 0.01, 0.5
# In seconds: the least between two readings, and between two scans.
_READ_EVERY, _SCAN_EVERY = 0.9, 2.5
# The main thread's scans see more, so others wait this many seconds for it to take a turn.
_PATIENCE = 30.0
# This many new modules between two readings are an import, which is no leak.
_MODULES = 50


@dataclass
class _Climb:
    """One variable's size since it last shrank. Up to `usual` it has come and gone before."""

    began: float
    start: int
    latest: float
    size: int
    rises: int = 0
    usual: float = 0

    @property
    def gain(self) -> int:
        return self.size - self.start

    def after(self, now: float, size: int) -> "_Climb":
        if size < self.size - max(LEAST_RISE / 2, self.gain / 4):
            usual = max(self.usual, self.size + self.gain / 2) if self.rises else self.usual
            return _Climb(now, size, now, size, usual=usual)
        if size > self.size + max(LEAST_RISE / 4, self.size / 50):  # beyond sampling's error
            return _Climb(self.began, self.start, now, size, self.rises + 1, self.usual)
        return self if self.rises else _Climb(now, self.start, now, self.size, 0, self.usual)

    def is_steady(self, now: float, is_exact: bool) -> bool:
        """Whether it has risen again and again, and has not stopped."""
        rises, gain = (2, 2 * LEAST_RISE) if is_exact else (MOST_RISES, SURE_RISE)
        if self.rises < rises or self.gain < gain or self.size <= self.usual:
            return False
        return now - self.latest < 3 * (self.latest - self.began) / self.rises


class Trend:
    """Follows the readings of a panel. `verdict` says what keeps growing, or is ""."""

    def __init__(self) -> None:
        self._start_afresh()

    def look(self, use: Usage, cell_is_running: bool) -> None:
        """Take in `use`, which has just been read. Any thread may call this, however often."""
        now = time.monotonic()
        if in_main_thread() and cell_is_running:
            self._main_looked = now
        if not cell_is_running:
            _withdraw_fold_verdict()
        if not cell_is_running or len(sys.modules) > self._modules + _MODULES:
            self._start_afresh()
        elif now >= self._next_reading:
            self._read(use, now)

    def _start_afresh(self) -> None:
        self.verdict = ""
        self._began = time.monotonic()
        self._next_reading = self._scanned = self._scanning = 0.0
        self._main_looked = self._began - _PATIENCE
        self._modules = len(sys.modules)
        self._levels = collections.deque[Size](maxlen=3)
        self._lowest: Size | None = None  # since the last scan
        self._floor_at_scan = Size()
        self._climbs: dict[tuple[str, str], _Climb] = {}  # by kind of memory, and name
        self._found: Scan | None = None

    def _read(self, use: Usage, now: float) -> None:
        self._modules = len(sys.modules)
        level = Size(use.process - bytes_in_slabs(), sum(one.allocated for one in use.gpus))
        if registry.folds and _has_risen(level, Size(*registry.folds[-1][1:3])):
            _withdraw_fold_verdict()
        self._levels.append(level._replace(ram=level.ram - system.mapped_file_bytes()))
        self._next_reading = now + _READ_EVERY
        floor = _least(*self._levels)
        self._lowest = _least(floor, self._lowest or floor)
        has_grown = _has_risen(self._lowest, floor)
        may_be_gone = bool(self.verdict) and _has_risen(floor, self._floor_at_scan)
        if (has_grown or may_be_gone) and self._may_scan(now, is_urgent=may_be_gone):
            self._scan(now, floor)
        self.verdict = " ".join(filter(None, (self._judge(place, now) for place in Size._fields)))

    def _may_scan(self, now: float, is_urgent: bool) -> bool:
        if not in_main_thread() and now - self._main_looked < _PATIENCE:
            return False
        allowed = _ALLOWANCE * (1 + is_urgent) + _SHARE_OF_TIME * (now - self._began)
        return self._scanning < allowed and (is_urgent or now - self._scanned > _SCAN_EVERY)

    def _scan(self, now: float, floor: Size) -> None:
        start = time.thread_time()
        try:
            self._found = found = scan(graphs=in_main_thread())
        except RuntimeError:  # the main thread has changed a dict meanwhile
            return
        finally:
            self._scanning += time.thread_time() - start
        self._scanned, self._lowest, self._floor_at_scan = now, floor, floor
        for place in Size._fields:
            sizes = {name: getattr(size, place) for name, size in found.sizes.items()}
            sizes[""] = getattr(floor, place) - getattr(found.total, place)
            known = {name for kind, name in self._climbs if kind == place}
            for name in known | {name for name, size in sizes.items() if size >= LEAST_RISE / 4}:
                size = sizes.get(name, 0)
                climb = self._climbs.get((place, name), _Climb(now, size, now, size))
                self._climbs[place, name] = climb.after(now, size)

    def _judge(self, place: str, now: float) -> str:
        gains = {
            name: climb.gain
            for (kind, name), climb in self._climbs.items()
            if kind == place and climb.is_steady(now, is_exact=name not in ("", WORKERS))
        }
        if not gains or self._found is None:
            return ""
        name = growth.deepest_gainer({name: gains[name] for name in gains if name} or gains)
        climb = self._climbs[place, name]
        rate, room = climb.gain / (climb.latest - climb.began), growth.room_in(place)
        cause = f"in {growth.with_advice(name, self._found)}" if name else growth.IN_NO_VARIABLE
        return (
            f"{growth.MEMORY[place]} grows by {format_size(round(60 * rate))} a minute, {cause}. "
            f"The {format_size(room)} that is free will last about {_in_words(room / rate)}."
        )


def _least(*sizes: Size) -> Size:
    return Size(min(size.ram for size in sizes), min(size.gpu for size in sizes))


def _has_risen(before: Size, after: Size) -> bool:
    return max(after.ram - before.ram, after.gpu - before.gpu) >= LEAST_RISE


def _withdraw_fold_verdict() -> None:
    registry.folds[-1:] = [fold._replace(verdict="") for fold in registry.folds[-1:]]


def _in_words(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.0f} hours"
