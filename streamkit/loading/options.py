"""How a loader wants its batches made."""

import multiprocessing
from dataclasses import dataclass

from streamkit.loading.devices import DeviceMover
from streamkit.loading.identity import WorkerInit
from streamkit.loading.workers import Context


@dataclass(frozen=True)
class LoadOptions:
    """For one pass. They are `Loader`'s arguments, with the defaults filled in."""

    workers: int
    context: Context
    worker_init: WorkerInit | None
    persistent: bool
    prefetch_factor: int
    timeout: float | None
    mover: DeviceMover | None
    progress: bool

    @property
    def forks(self) -> bool:
        return bool(self.context.get_start_method() == "fork")

    @property
    def processes(self) -> int:
        """As many as may be started: another loader's worker may start none."""
        return 0 if multiprocessing.current_process().daemon else self.workers
