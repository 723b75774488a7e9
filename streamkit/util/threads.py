"""Several threads on one batch, for when they would otherwise wait."""

import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from streamkit.util import forking, stopping

T = TypeVar("T")


def split_over_threads(work: Callable[[range], T], count: int, threads: int) -> list[T]:
    """The results of `work` on consecutive parts of ``range(count)``."""
    threads = max(1, min(threads, count))
    first, *others = (
        range(i * count // threads, (i + 1) * count // threads) for i in range(threads)
    )
    if not others:
        return [work(first)]
    with ThreadPoolExecutor(len(others), "streamkit-loader") as pool:
        rest = [pool.submit(contextvars.copy_context().run, _help, work, part) for part in others]
        return [work(first), *map(stopping.result_of, rest)]


def _help(work: Callable[[range], T], part: range) -> T:
    with forking.at_work():
        return work(part)
