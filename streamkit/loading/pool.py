"""Starting worker processes, and keeping them between the passes of one loader."""

import os
import threading
from collections.abc import Callable, Sequence

from streamkit.loading.identity import WorkerIdentity
from streamkit.loading.options import LoadOptions
from streamkit.loading.workers import Maker, Worker, kill_all, pickled
from streamkit.memory import registry
from streamkit.memory.ledger import PREFETCH
from streamkit.util.interrupts import shielded


class WaitingWorkers:
    """A `Holder`, so that `release` ends them: a forked process keeps all that it inherited."""

    kind = PREFETCH
    held = last_used = 0

    def __init__(self) -> None:
        self._workers: list[Worker] = []
        self._serving: object = None
        self._timer: threading.Timer | None = None
        self._owner = os.getpid()
        registry.holders.add(self)

    def keep(self, workers: Sequence[Worker], serving: object, seconds: float | None) -> None:
        """Keep idle workers for `seconds`, or until they are released."""
        self.release()
        self._workers, self._serving = list(workers), serving
        if seconds is not None:
            self._timer = threading.Timer(seconds, kill_all, [self._workers])
            self._timer.name, self._timer.daemon = "streamkit-workers", True
            self._timer.start()

    def take(self, count: int, will_do: Callable[[object], bool]) -> list[Worker]:
        """Those that are waiting, if there are `count`, all alive, and what they serve will do."""
        self._stop_timer()
        if self._workers and self._owner == os.getpid() and will_do(self._serving):
            workers, self._workers = self._workers, []
            if len(workers) == count and all(worker.is_alive() for worker in workers):
                return workers
            self._workers = workers
        self.release()
        return []

    def shrink(self, size: int) -> None:
        """They hold nothing that the budget counts."""

    @shielded()
    def release(self) -> None:
        if self._owner == os.getpid():
            self._stop_timer()
            kill_all(self._workers)
            self._serving = None

    def _stop_timer(self) -> None:
        timer, self._timer = self._timer, None
        if timer is not None and self._owner == os.getpid():
            timer.cancel()
            if timer is not threading.current_thread():
                timer.join()


def start_workers(
    workers: list[Worker], count: int, maker: Maker, options: LoadOptions, seed: int
) -> None:
    """Add each to `workers` as it starts, so that an interrupt leaves none unaccounted for."""
    if options.forks:
        maker.ready_to_fork()
    payload = maker if options.forks else pickled(maker)
    for number in range(count):
        identity = WorkerIdentity(number, count, seed + number, options.worker_init)
        workers.append(Worker(options.context, payload, identity))
