"""The one budget: a table, shared with all workers, of who holds how many bytes."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator

import numpy as np

from streamkit import settings
from streamkit.memory.budget import system
from streamkit.memory.budget.shared import Handle, SharedFile
from streamkit.util.concurrency.interrupts import shielded
from streamkit.util.files import is_running

DEFAULT_MEMORY = "40%"

CACHE, PREFETCH = 1, 2
_ROWS = 2048
# Holders share this row once all the others are taken. What they write in it counts for nothing.
SPARE_ROW = _ROWS - 1
_FIELDS = ("owner", "kind", "held", "group", "born", "used", "spent")
_BUDGET, _CEILING, _DISK, _CLOCK, _CREATOR, _HEADER = range(6)

# The first is the one. Appending is how threads that race to make it come to agree.
_known: list["Ledger"] = []


class _Locking(threading.local):
    postponed: list[Callable[[], object]] | None = None  # None outside `Ledger.locked`


_thread = _Locking()


class Ledger:
    """One row for each cache and loader. Hold `locked()` to check `room` and then spend it.

    A holder writes only its own row, so a process that dies cannot leave the total wrong.
    """

    def __init__(self, file: SharedFile) -> None:
        self.file = file
        self._header = file.numbers[:_HEADER]
        columns = file.numbers[_HEADER:].reshape(len(_FIELDS), _ROWS)
        self.owner, self.kind, self.held, self.group, self.born, self.used = columns[:-1]
        self.spent = columns[-1]  # the microseconds that a cache's entries took to make

    @property
    def budget(self) -> int:
        return int(self._header[_BUDGET])

    @property
    def allowed(self) -> int:
        """The budget, or less while the machine is short of RAM."""
        return int(min(self._header[_BUDGET], self._header[_CEILING]))

    @property
    def disk_budget(self) -> int:
        return int(self._header[_DISK])

    @property
    def clock(self) -> int:
        """How many samples all caches have been asked for. Idleness is measured in these."""
        return int(self._header[_CLOCK])

    @property
    def is_ours(self) -> bool:
        """False in a worker, which has the ledger of the process that started it."""
        return bool(self._header[_CREATOR] == os.getpid())

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with shielded():
            _thread.postponed = []
            try:
                with self.file.locked():
                    yield
            finally:
                postponed, _thread.postponed = _thread.postponed, None
                for action in postponed:
                    self.run_locked(action)

    def run_locked(self, action: Callable[[], object]) -> None:
        """Run `action` under the lock: now, or once this thread has left it.

        This is for what a finalizer may ask, since the collector can run one under the lock too.
        """
        if _thread.postponed is not None:
            _thread.postponed.append(action)
            return
        with self.locked():
            action()

    def set_ceiling(self, size: int | None) -> None:
        self._header[_CEILING] = 1 << 62 if size is None else max(size, 0)

    def room(self) -> int:
        return self.allowed - self.all_held()

    def all_held(self) -> int:
        return int(self.held[:SPARE_ROW].sum())

    def total(self, kind: int) -> int:
        return int(self.held[self.kind == kind].sum())

    def touch(self, row: int, samples: int) -> None:
        self._header[_CLOCK] += samples
        self.used[row] = self._header[_CLOCK]

    def claim(self, kind: int, group: int = 0) -> int:
        """Take a free row, or else give `SPARE_ROW`."""
        self.reap()
        with self.locked():
            row = int(self.owner.argmin())
            if row == SPARE_ROW:
                return row
            self.owner[row], self.kind[row], self.group[row] = os.getpid(), kind, group
            self.born[row] = self.used[row] = self.clock
            self.spent[row] = 0
            return row

    def reap(self) -> None:
        """Take back the shares of processes that have died."""
        for pid in set(self.owner[self.owner > 0].tolist()) - {os.getpid()}:
            if not is_running(pid):
                with self.locked():
                    self._free(self.owner == pid)

    def free_own(self, row: int) -> None:
        """Give a row back, unless this is a forked copy. Finalizers call it: no lock."""
        if self.owner[row] == os.getpid():
            self._free(row)

    def _free(self, rows: int | np.ndarray) -> None:
        self.held[rows] = 0
        self.owner[rows] = 0

    def read_settings(self, disk_budget: Callable[[], int], force: bool = False) -> None:
        """Publish this process's settings. A worker's own do not count unless it insists."""
        if force or self.is_ours:
            machine = settings.size("memory", system.ram().limit, DEFAULT_MEMORY)
            self._header[_BUDGET] = machine // settings.ranks()
            self._header[_DISK] = disk_budget()

    @classmethod
    def create(cls) -> "Ledger":
        made = cls(SharedFile.create(_HEADER + len(_FIELDS) * _ROWS))
        made.file.numbers[_CREATOR] = os.getpid()
        made.set_ceiling(None)
        return made


def ledger() -> Ledger:
    """The ledger of this process, which forked workers inherit."""
    return _known[0] if _known else _adopt(Ledger.create())


def ledger_in(file: SharedFile) -> Ledger:
    return _known[0] if _known and _known[0].file is file else Ledger(file)


def join(handle: Handle) -> Ledger | None:
    """Open the ledger of the process that started this one, and adopt it if we have none."""
    if (file := SharedFile.attach(handle)) is None:
        return None
    joined = Ledger(file)
    _adopt(joined)
    return joined


def _adopt(book: Ledger) -> Ledger:
    _known.append(book)
    del _known[1:]
    return _known[0]
