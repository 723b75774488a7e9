"""The threads and worker processes of one pass."""

from collections.abc import Callable

from streamkit.loading.options import LoadOptions
from streamkit.loading.pool import WaitingWorkers, start_workers
from streamkit.loading.prefetch import Prefetcher
from streamkit.loading.workers import Maker, Worker, kill_all

# The seconds for which threads are waited for. One on a dead mount must not hang the notebook.
_PATIENCE = 0.5


class Crew:
    def __init__(self, options: LoadOptions, waiting: WaitingWorkers) -> None:
        self.prefetcher: Prefetcher | None = None
        self.workers: list[Worker] = []
        self._options = options
        self._waiting = waiting

    @property
    def ahead(self) -> int:
        prefetcher = self.prefetcher
        return prefetcher.ahead if prefetcher else 0

    def hire(self, count: int, maker: Maker, seed: int, will_do: Callable[[object], bool]) -> None:
        """Take the waiting workers if what they serve `will_do`, and otherwise start new ones."""
        self.workers = self._waiting.take(count, will_do)
        if not self.workers:
            start_workers(self.workers, count, maker, self._options, seed)

    def put_by(self, serving: object, seconds: float | None) -> None:
        """Have the workers wait for another pass."""
        if self.prefetcher and self.workers:
            self.prefetcher.stop()
            if self.prefetcher.join(_PATIENCE):
                self._waiting.keep(self.workers, serving, seconds)
                self.workers = []

    def dismiss(self) -> None:
        prefetcher, self.prefetcher = self.prefetcher, None
        if prefetcher:
            prefetcher.stop()
        kill_all(self.workers)
        if prefetcher:
            prefetcher.join(_PATIENCE)
