"""Who a worker process is, as torch's ``get_worker_info`` tells the user's code."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

from torch.utils.data import Dataset, get_worker_info

# Torch has a public way to read this, and none to set it.
from torch.utils.data._utils import worker as torch_worker

from streamkit.transforms.randomness import seed_globals

WorkerInit = Callable[[int], None]


class WorkerIdentity(NamedTuple):
    number: int
    among: int
    seed: int
    init: WorkerInit | None

    def take_on(self, dataset: object) -> None:
        """In the worker, before it loads anything."""
        data = cast(Dataset[object], dataset)
        _tell_torch(
            torch_worker.WorkerInfo(
                id=self.number, num_workers=self.among, seed=self.seed, dataset=data
            )
        )
        seed_globals(self.seed)
        if self.init is not None:
            self.init(self.number)


@contextlib.contextmanager
def incognito() -> Iterator[None]:
    """In a worker, torch would collate into /dev/shm, which may be tiny and is of no use to us."""
    if (info := get_worker_info()) is None:
        yield
        return
    _tell_torch(None)
    try:
        yield
    finally:
        _tell_torch(info)


def _tell_torch(info: torch_worker.WorkerInfo | None) -> None:
    torch_worker._worker_info = info  # noqa: SLF001
