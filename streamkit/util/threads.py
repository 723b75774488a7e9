"""Several threads on one batch, for when they would otherwise wait."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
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
    # Not a pool's threads, which Python waits for at exit before anything can stop them.
    futures = [Future[T]() for _ in others]
    helpers = [_start(work, part, future) for part, future in zip(others, futures, strict=True)]
    try:
        own = work(first)
    finally:
        for helper in helpers:
            while helper.is_alive():
                forking.give_way()
                helper.join(stopping.GLANCE)
    return [own, *(future.result() for future in futures)]


def _start(work: Callable[[range], T], part: range, future: Future[T]) -> threading.Thread:
    def run() -> None:
        with forking.at_work():
            try:
                future.set_result(work(part))
            except BaseException as error:
                future.set_exception(error)

    context = contextvars.copy_context()
    thread = threading.Thread(target=context.run, args=(run,), name="streamkit-loader", daemon=True)
    thread.start()
    return thread
