"""Streamkit beside other loaders, from a zip on disk to three epochs of batches.

Usage: make bench [PHOTOS=FOLDER_OF_PHOTOGRAPHS]. It writes results.json, tables.md and plot.png.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import report
from benchmarks.contenders import LIMITS, OURS, PEERS
from benchmarks.workloads import WORKLOADS, crops, photographs

ROOT = Path(__file__).parents[1]
RESULT = "out.json"
SIZE, EXACT, PLAIN, QUARTER, FAST = OURS
# Those that are compared most closely run next to each other, since a machine's speed drifts.
_MAIN = ["FFCV raw", SIZE, EXACT, "ImageFolder", PLAIN]
_EVERYONE = _MAIN + [name for name in PEERS | LIMITS if name not in _MAIN]
ENTRIES = {
    "faces": _EVERYONE,
    "photos": [*_EVERYONE[:5], QUARTER, *_EVERYONE[5:]],
    "camera": [name for name in _EVERYONE if name not in (PLAIN, "bare gather")],
    "mosaic": [SIZE, "ImageFolder"],
    "augmented": [FAST, "FFCV raw", SIZE, EXACT, "FFCV JPEG"],
}


def launch(name, workload, archive, work, tree=ROOT, **options):
    """A process that leaves one contender's figures in the folder `work`.

    `tree` holds the streamkit to measure.
    """
    with open(archive, "rb") as file:
        while file.read(1 << 24):  # everyone starts with the zip in the page cache
            pass
    command = [sys.executable, "-m", "benchmarks.measure", name, workload, archive, RESULT]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tree), str(ROOT)])}
    return subprocess.Popen(
        command, cwd=work, env=environment, stdout=subprocess.DEVNULL, **options
    )


def measure(name, workload, archive):
    """One contender's figures. Exits if it fails, or a slower peer would pass for the best."""
    with tempfile.TemporaryDirectory() as work:
        process = launch(name, workload, archive, work, stderr=subprocess.PIPE, text=True)
        _, errors = process.communicate()
        if (result := Path(work, RESULT)).exists():
            return json.loads(result.read_text())
    sys.exit(
        f"{errors[-1500:]}\n{name} failed on {workload}. Mend it, or name others in --loaders."
    )


def is_far_behind(name, results):
    """Whether a peer's earlier whole job took over 1.5 times the best peer's."""
    if name in OURS or name == "ImageFolder" or not results.get(name):
        return False
    best = min(results[peer][0]["whole job"] for peer in PEERS if results.get(peer))
    return name in LIMITS or results[name][0]["whole job"] > 1.5 * best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="?", help="default: scikit-image's sample photographs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", default=list(ENTRIES), choices=ENTRIES)
    parser.add_argument("--loaders", nargs="+", default=list(OURS | PEERS | LIMITS))
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    photos, results = photographs(args.photos), {name: {} for name in args.workloads}
    with tempfile.TemporaryDirectory() as data:
        for job in map(WORKLOADS.get, args.workloads):
            if not Path(data, job.archive).exists():
                crops(photos, job.count, job.shape, Path(data, job.archive), job.tiles)
        for turn in range(args.rounds):
            for workload, found in results.items():
                for name in ENTRIES[workload][:: -1 if turn % 2 else 1]:
                    archive = Path(data, WORKLOADS[workload].archive)
                    if name in args.loaders and not is_far_behind(name, found):
                        one = measure(name, workload, archive)
                        found.setdefault(name, []).append(one)
                        print(f"{workload}, {name}: {one['whole job']:.1f} s", flush=True)
                (args.out / "results.json").write_text(json.dumps(results))
    report.write(results, args.out)


if __name__ == "__main__":
    main()
