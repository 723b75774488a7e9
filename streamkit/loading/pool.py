"""Worker processes that wait between the passes of one loader."""

import os
import threading
from collections.abc import Sequence

from streamkit.loading.workers import Worker, kill_all
from streamkit.memory import registry
from streamkit.memory.ledger import PREFETCH


class WaitingWorkers:
    """A `Holder`, so that `release` ends them: a forked process keeps all that it inherited."""

    kind = PREFETCH
    held = shared_bytes = last_used = 0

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

    def take(self, serving: object) -> list[Worker]:
        """Those that are waiting, if they serve the same and are all alive."""
        self._stop_timer()
        if self._serving is serving and self._owner == os.getpid():
            workers, self._workers = self._workers, []
            if all(worker.is_alive() for worker in workers):
                return workers
            self._workers = workers
        self.release()
        return []

    def shrink(self, size: int) -> None:
        """They hold nothing that the budget counts."""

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
