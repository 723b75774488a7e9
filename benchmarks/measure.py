"""Time one contender on one workload, in this process and the current folder.

Usage: python -m benchmarks.measure CONTENDER WORKLOAD ARCHIVE RESULT.json
"""

import json
import sys
import threading
import time
from pathlib import Path

import torch

from benchmarks.contenders import LIMITS, OURS, PEERS
from benchmarks.workloads import BATCH, WORKLOADS

EPOCHS = 3


def used_ram():
    """The machine's anonymous and shared memory: workers count, and page cache does not."""
    with open("/proc/meminfo") as file:
        return sum(
            int(row.split()[1]) * 1024 for row in file if row.startswith(("AnonPa", "Shmem:"))
        )


def watch(peak):
    while True:
        peak[0] = max(peak[0], used_ram())
        time.sleep(0.1)


def epoch(batches, job, firsts):
    """When it began and when it ended."""
    start, count = time.perf_counter(), 0
    for batch in batches:
        images = batch["image"] if isinstance(batch, dict) else batch[0]
        assert images.shape[1:] == (3, job.size, job.size) and images.dtype is torch.float32
        assert 0 < images.numpy().max() < 3  # reads every value
        count += len(images)
        firsts.append(time.perf_counter())
    assert not count or job.count <= count < job.count + BATCH, count
    return start, time.perf_counter()


def seconds(spans):
    return sum(end - start for start, end in spans)


def main(name, workload, archive, result):
    job = WORKLOADS[workload]
    start = (OURS | PEERS | LIMITS)[name](job)
    peak, firsts = [before := used_ram()], []
    threading.Thread(target=watch, args=(peak,), daemon=True).start()
    began = time.perf_counter()
    batches = start(archive)
    setup = time.perf_counter() - began
    spans = [epoch(batches, job, firsts) for _ in range(EPOCHS)]
    whole = time.perf_counter() - began
    while seconds(spans[1:]) < 2:  # two short epochs are too few to time
        spans.append(epoch(batches, job, firsts))
    figures = {
        "set-up": setup,
        "first batch": firsts[0] - began if firsts else 0,
        "first epoch": job.count / seconds(spans[:1]),
        "later epochs": job.count * len(spans[1:]) / seconds(spans[1:]),
        "whole job": whole,
        "RAM": max(peak[0], used_ram()) - before,
        "disk": sum(path.stat().st_blocks * 512 for path in Path().rglob("*")),
        "spans": spans,
    }
    Path(result).write_text(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
