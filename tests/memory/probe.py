"""Memory by the operating system's count, for scripts that the tests run in a fresh process."""

import contextlib
import os
import threading
from pathlib import Path

import psutil

MIB = 1 << 20


def resident():
    """Anonymous memory of this process and its children, plus every memfd that any has open."""
    total, memfds = 0, {}
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(OSError, IndexError):
            rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            total += int(rollup.split("Pss_Anon:")[1].split()[0]) * 1024
            for link in os.scandir(f"/proc/{process.pid}/fd"):
                with contextlib.suppress(OSError):
                    if os.readlink(link).startswith(("/memfd:", "/dev/shm/")):
                        status = os.stat(link)
                        memfds[status.st_ino] = status.st_blocks * 512
    return total + sum(memfds.values())


def allocated(store):
    """The bytes that the system has behind one store's stretch of its file."""
    file, total = store.file, 0
    at, stop = file.handle.start, file.end + len(file.data)
    with contextlib.suppress(OSError):  # there is no more data
        while (at := os.lseek(file.fd, at, os.SEEK_DATA)) < stop:
            hole = os.lseek(file.fd, at, os.SEEK_HOLE)
            total, at = total + min(hole, stop) - at, hole
    return total


class Peak:
    """The most that `resident` rose to, above its value at the start, in MiB."""

    def __enter__(self):
        self.base = self._most = resident()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample)
        self._thread.start()
        return self

    def _sample(self):
        while not self._done.wait(0.03):
            self._most = max(self._most, resident())

    def __exit__(self, *exception):
        self._done.set()
        self._thread.join()
        self.rise = (self._most - self.base) / MIB
