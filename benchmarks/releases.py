"""This checkout beside an earlier commit, in turns, on the workloads of `compare`.

Usage: python -m benchmarks.releases COMMIT PHOTOS
"""

import argparse
import statistics
import subprocess
import tempfile
from pathlib import Path

from benchmarks.compare import ROOT, measure
from benchmarks.contenders import OURS
from benchmarks.workloads import WORKLOADS, crops, photographs

MEASURES = ("first epoch", "later epochs")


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
                ratios = [
                    one_round(name, workload, archive, earlier, n) for n in range(args.rounds)
                ]
                shown = [f"{key} {spread([one[key] for one in ratios])}" for key in MEASURES]
                print(f"{workload}, {name}: {'; '.join(shown)}", flush=True)


def one_round(name, workload, archive, earlier, turn):
    """How many times as fast this checkout is. Who goes first alternates."""
    trees = [ROOT, earlier][:: -1 if turn % 2 else 1]
    found = {tree: measure(name, workload, archive, tree) for tree in trees}
    return {key: found[ROOT][key] / found[earlier][key] for key in MEASURES}


def spread(values):
    return f"{statistics.median(values):.2f} ({min(values):.2f}–{max(values):.2f})"


if __name__ == "__main__":
    main()
