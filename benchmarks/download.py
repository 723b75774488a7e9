"""Download speed on loopback, as ratios within one run: ``python benchmarks/download.py``."""

import contextlib
import multiprocessing
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from streamkit.downloads.download import download
from tests.downloads.server import MIB, Host, content

REPEATS = 9


def serve(pipe, size, rate):
    with Host(content(4 * MIB), size, rate=rate) as host:
        pipe.send(host.url)
        pipe.recv()


@contextlib.contextmanager
def hosted(size, rate=None):
    """A host in its own process, so that it does not share the client's interpreter lock."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.Process(target=serve, args=(theirs, size, rate))
    process.start()
    try:
        yield ours.recv()
    finally:
        ours.send(None)
        process.join()


def streamkit(url, path, connections="auto"):
    download(url, path, connections=connections, progress=False)


def curl(url, path):
    subprocess.run(["curl", "-fsS", "--noproxy", "*", "-o", path, url], check=True)


def compare(title, size, rate, others, repeats=REPEATS):
    tools = {"streamkit": streamkit, **others}
    seconds = {name: [] for name in tools}
    with hosted(size, rate) as url:
        for _ in range(repeats):
            for name, tool in tools.items():
                with tempfile.TemporaryDirectory() as folder:
                    path, start = Path(folder, "data.bin"), time.perf_counter()
                    tool(url, path)
                    seconds[name].append(time.perf_counter() - start)
                    assert path.stat().st_size == size
    speeds = {name: size / MIB / statistics.median(times) for name, times in seconds.items()}
    print(f"{title}: streamkit {speeds['streamkit']:.0f} MiB/s")
    for name in others:
        print(f"  {speeds['streamkit'] / speeds[name]:.2f}x {name} ({speeds[name]:.0f} MiB/s)")


def main():
    if shutil.which("curl"):
        compare("512 MiB, no throttle", 512 * MIB, None, {"curl": curl})
    else:
        print("curl is not installed, so it is left out")
    one = {"one connection": partial(streamkit, connections=1)}
    compare("64 MiB, 16 MiB/s a connection", 64 * MIB, 16 * MIB, one, repeats=1)


if __name__ == "__main__":
    main()
