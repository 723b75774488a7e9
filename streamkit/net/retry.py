"""Waiting and trying again, a bounded number of times."""

import random
import time
from typing import NamedTuple

from streamkit.util import stopping

ATTEMPTS = 6
FIRST_WAIT = 0.5
# A host that asks for a longer wait than this is reported instead.
LONGEST_WAIT = 330


class Transient(Exception):
    """A failure that may pass. Its text holds no secrets. `wait` is what the host asked for."""

    def __init__(self, message: str, wait: float | None = None) -> None:
        super().__init__(message)
        self.wait = wait


class Setback(NamedTuple):
    """Why the last try failed, and when by ``time.monotonic`` the next begins."""

    reason: str
    until: float


class Backoff:
    """Counts failures in a row, and waits twice as long after each."""

    def __init__(self) -> None:
        self._failures = 0
        self.setback: Setback | None = None

    def progressed(self) -> None:
        self._failures = 0
        self.setback = None

    def failed(self, error: Transient) -> bool:
        """Wait, and say whether to try again."""
        self._failures += 1
        if self._failures >= ATTEMPTS or (error.wait or 0) > LONGEST_WAIT:
            return False
        own = FIRST_WAIT * 2 ** (self._failures - 1) * random.SystemRandom().uniform(1, 1.25)
        seconds = max(own, error.wait or 0)
        self.setback = Setback(str(error), time.monotonic() + seconds)
        stopping.sleep(seconds)
        return True
