"""Open a zip of a million members with streamkit and with `zipfile`, and compare.

    python benchmarks/index.py [--members N] [--repeats N]

Each figure comes from a fresh process. Time is that of the call, the best of the repeats. Memory is
the whole process's peak by the system's count, the interpreter and NumPy included.
Exits with 1 if a target is missed at a million members or more.
"""

import argparse
import json
import os
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path


def write(path: str, members: int) -> None:
    """Names like ImageNet's, shuffled so that sorting them is real work."""
    numbers = list(range(members))
    random.Random(0).shuffle(numbers)
    with zipfile.ZipFile(path, "w") as archive:
        for i in numbers:
            archive.writestr(f"train/n{i % 1000:08}/{i:07}.JPEG", i.to_bytes(4, "little"))


def measure(tool: str, path: str) -> dict[str, float]:
    if tool == "zipfile":
        start = time.perf_counter()
        archive = zipfile.ZipFile(path)
        seconds, count = time.perf_counter() - start, len(archive.filelist)
    else:
        from streamkit import open as open_source

        start = time.perf_counter()
        archive = open_source(path)
        seconds, count = time.perf_counter() - start, len(archive)
    assert archive.read("train/n00000007/0000007.JPEG") == b"\7\0\0\0"
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"seconds": seconds, "count": count, "peak": peak * (sys.platform == "darwin" or 1024)}


def child(task: str, path: Path, members: int) -> str:
    """Even writing happens in a child: a process's peak starts from its parent's."""
    env = {
        **os.environ,
        "PYTHONPATH": str(Path(__file__).resolve().parents[1]),
        "STREAMKIT_HOME": str(path.parent / "home"),
        "STREAMKIT_PROGRESS": "0",
    }
    command = [sys.executable, __file__, "--members", str(members), "--child", task, str(path)]
    return subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--members", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        task, path = args.child
        print(json.dumps(write(path, args.members) if task == "write" else measure(task, path)))
        return 0

    runs: dict[str, list[dict[str, float]]] = {"zipfile": [], "open": [], "reopen": []}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "members.zip")
        print(f"Writing {args.members:,} members...", flush=True)
        child("write", path, args.members)
        for _ in range(args.repeats):
            shutil.rmtree(path.parent / "home", ignore_errors=True)
            for task, results in runs.items():
                results.append(json.loads(child(task, path, args.members)))
                assert results[-1]["count"] == args.members
    seconds = {task: min(run["seconds"] for run in results) for task, results in runs.items()}
    peak = {task: max(run["peak"] for run in results) for task, results in runs.items()}
    for task in runs:
        print(f"{task:8} {seconds[task]:7.3f} s {peak[task] / 2**20:7.1f} MiB")
    ratios = [
        ("open, times faster", seconds["zipfile"] / seconds["open"], 2),
        ("open, times less memory", peak["zipfile"] / peak["open"], 5),
        ("reopen, times faster", seconds["zipfile"] / seconds["reopen"], 20),
    ]
    for what, ratio, target in ratios:
        print(f"{what:24} {ratio:6.1f}  (target at a million members: {target})")
    return int(args.members >= 1_000_000 and any(ratio < target for _, ratio, target in ratios))


if __name__ == "__main__":
    sys.exit(main())
