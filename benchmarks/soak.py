"""Folds for half an hour, with interrupts, releases, budget changes and killed workers.

Every batch is compared with what the transform gives as written. Memory, threads and descriptors
are read after a first round of each kind, and then at intervals.

Usage: python -m benchmarks.soak [MINUTES]
"""

import collections
import contextlib
import gc
import itertools
import os
import random
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch
from torchvision import transforms as T

import streamkit as sk
from tests.data import encoded, picture, write_zip
from tests.hosting import hosting
from tests.memory.probe import MIB, resident

IMAGES = 600
READINGS = 6
STEPS = [T.Resize((64, 64)), T.RandomRotation((90, 90)), T.ToTensor()]
TRANSFORMS = {
    "threads": T.Compose([STEPS[0], STEPS[2]]),
    "known steps": T.Compose(STEPS),
    "own code": T.Compose([*STEPS, lambda image: 1 - image]),
}


class Mischief:
    """Does something to the main thread's training every half second or so."""

    def __init__(self):
        self.done = collections.Counter()
        self.pressed_at = None
        self._random = random.Random(0)

    @contextlib.contextmanager
    def afoot(self):
        over = threading.Event()
        thread = threading.Thread(target=self._run, args=(over,))
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()

    def _run(self, over):
        acts = [self.release, self.release, self.change_budget, self.kill_worker, self.interrupt]
        while not over.wait(self._random.expovariate(2)) and self.pressed_at is None:
            act = self._random.choice(acts)
            self.done[act.__name__] += act() is not False

    def release(self):
        sk.release()

    def change_budget(self):
        memory, disk = self._random.choice([1, 4, 16, 500]), self._random.choice([0, 5, 500])
        sk.configure(memory=f"{memory}MB", disk=f"{disk}MB")

    def kill_worker(self):
        with contextlib.suppress(psutil.Error, IndexError):
            return self._random.choice(psutil.Process().children()).kill()
        return False

    def interrupt(self):
        self.pressed_at = time.monotonic()
        os.kill(os.getpid(), signal.SIGINT)


def train(source, transform, expected, counts):
    data = sk.ImageDataset(source, transform, labels=lambda name: int(Path(name).stem))
    for fold in sk.folds(data, 3, stratify=False):
        loader = sk.Loader(fold.train, 16, shuffle=True, num_workers=2)
        for _ in range(2):
            seen = []
            for images, numbers in loader:
                assert torch.allclose(images, expected[numbers], atol=1e-5), "a wrong batch"
                seen += numbers.tolist()
                counts["batches"] += 1
            assert sorted(seen) == sorted(fold.train.targets), "a wrong epoch"
        counts["folds"] += 1


def holdings():
    sk.release()
    time.sleep(3)  # for the threads that look after caches to see that none is left
    process = psutil.Process()
    return {
        "MiB": round(resident() / MIB),
        "threads": threading.active_count(),
        "descriptors": process.num_fds(),
        "Python objects": len(gc.get_objects()),
        "workers": len(process.children()),
        "budget in use": sk.usage().cache + sk.usage().prefetch,
    }


def soak(jobs, minutes):
    counts, mischief, slowest = collections.Counter(), Mischief(), 0
    for job in jobs:
        train(*job, collections.Counter())
    print("before:", holdings(), flush=True)
    for part in range(1, READINGS + 1):
        slowest = max(slowest, suffer(jobs, 60 * minutes / READINGS, counts, mischief))
        print(f"after {minutes * part / READINGS:g} minutes:", holdings(), flush=True)
    print(dict(counts), dict(mischief.done), f"slowest interrupt: {slowest:.2f} s")


def suffer(jobs, seconds, counts, mischief):
    """Gives the seconds that the slowest interrupt took to arrive."""
    slowest, end = 0, time.monotonic() + seconds
    for job in itertools.takewhile(lambda _: time.monotonic() < end, itertools.cycle(jobs)):
        mischief.pressed_at = None
        try:
            with mischief.afoot():
                try:
                    train(*job, counts)
                except sk.MemoryBudgetError as error:
                    assert "was killed" in str(error)
                except KeyboardInterrupt:
                    slowest = max(slowest, time.monotonic() - mischief.pressed_at)
                    mischief.pressed_at = 0
            if mischief.pressed_at:
                time.sleep(1)
                raise AssertionError("an interrupt was lost")
        except KeyboardInterrupt:  # it came as the round was ending
            until_alone()
    return slowest


def until_alone():
    for thread in threading.enumerate():
        if thread.name.endswith("(_run)"):
            thread.join()


def main(minutes=30):
    # A shell starts its background jobs with interrupts ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    pictures = [picture(number, (200, 150)) for number in range(IMAGES)]
    with tempfile.TemporaryDirectory() as folder, hosting(folder) as host:
        sk.configure(home=Path(folder, "home"))
        members = {f"{number}.png": encoded(one) for number, one in enumerate(pictures)}
        sources = write_zip(Path(folder, "a.zip"), members), f"{host.url}/a.zip"
        expected = {t: torch.stack(list(map(t, pictures))) for t in TRANSFORMS.values()}
        soak([(source, t, expected[t]) for source in sources for t in expected], float(minutes))


if __name__ == "__main__":
    main(*sys.argv[1:])
