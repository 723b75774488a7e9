"""This checkout beside an earlier commit, in turns, on the workloads of `compare`.

Usage: python -m benchmarks.releases COMMIT PHOTOS. It prints the speed of this over that.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.compare import RESULT, ROOT, launch
from benchmarks.contenders import OURS
from benchmarks.workloads import WORKLOADS, crops, photographs

TURN = 0.1  # seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("photos")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", default=["faces", "photos"], choices=WORKLOADS)
    parser.add_argument("--contenders", nargs="+", default=list(OURS)[:4], choices=OURS)
    args = parser.parse_args()
    photos = photographs(args.photos)
    with tempfile.TemporaryDirectory() as folder:
        earlier = Path(folder)
        packed = subprocess.check_output(["git", "archive", args.commit, "streamkit"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=packed, check=True)
        for workload in args.workloads:
            job = WORKLOADS[workload]
            archive = crops(photos, job.count, job.shape, earlier / job.archive, job.tiles)
            for name in args.contenders:
                orders = [[ROOT, earlier][:: -1 if n % 2 else 1] for n in range(args.rounds)]
                rounds = [one_round(name, workload, archive, trees) for trees in orders]
                gains = np.transpose([one[earlier] / one[ROOT] for one in rounds])
                first, later = map(spread, gains)
                print(f"{workload}, {name}: first epoch {first}; later {later}", flush=True)


class Runner:
    """A measurement that runs only in its turns, and is timed by those alone."""

    def __init__(self, name, workload, archive, work, tree):
        self._result = Path(work, RESULT)
        self._process = launch(name, workload, archive, work, tree, start_new_session=True)
        self._turns = []
        self._signal(signal.SIGSTOP)

    @property
    def is_done(self):
        return self._process.returncode is not None

    def take_a_turn(self):
        start = time.perf_counter()
        self._signal(signal.SIGCONT)
        time.sleep(TURN)
        self._signal(signal.SIGSTOP)
        self._turns.append((start, time.perf_counter()))

    def end(self):
        self._signal(signal.SIGKILL)

    def seconds(self):
        """For the first epoch, and for a later one."""
        first, *later = map(self._running_within, json.loads(self._result.read_text())["spans"])
        return np.array([first, statistics.mean(later)])

    def _running_within(self, span):
        return np.diff(np.clip(self._turns, *span)).sum()

    def _signal(self, number):
        if self._process.poll() is None:
            os.killpg(self._process.pid, number)


def one_round(name, workload, archive, trees):
    """Each tree's seconds. They take short turns, so that a drift in speed meets both alike."""
    with contextlib.ExitStack() as stack:
        runners = {}
        for tree in trees:
            work = stack.enter_context(tempfile.TemporaryDirectory())
            runners[tree] = Runner(name, workload, archive, work, tree)
            stack.callback(runners[tree].end)
        while unfinished := [runner for runner in runners.values() if not runner.is_done]:
            for runner in unfinished:
                runner.take_a_turn()
        return {tree: runner.seconds() for tree, runner in runners.items()}


def spread(values):
    return f"{statistics.median(values):.2f} ({min(values):.2f}–{max(values):.2f})"


if __name__ == "__main__":
    main()
