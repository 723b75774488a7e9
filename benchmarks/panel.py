"""What the open panel costs a loader, in a real kernel.

Usage, from the repository's root: python -m benchmarks.panel FOLDER_OF_PHOTOGRAPHS
"""

import sys
import tempfile

from benchmarks.workloads import crops, photographs
from tests.kernels import kernel

CELL = """
import statistics, time, streamkit as sk
from torchvision import transforms as T
from streamkit.widgets.panel import Panel

sk.configure(home=work)
data = sk.ImageDataset(archive, T.Compose([T.Resize(128), T.CenterCrop(128), T.ToTensor()]))
loader = sk.Loader(data, 64, shuffle=True)
list(loader)
spent, refresh = [], Panel.refresh

def timed(*arguments):
    start = time.perf_counter()
    refresh(*arguments)
    spent.append(time.perf_counter() - start)

def rate():
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < 1:
        count += sum(len(images) for images, _ in loader)
    return count / (time.perf_counter() - start)

Panel.refresh, ratios = timed, []
for turn in range(30):  # closed, open, open, closed: a steady drift cancels out
    closed = rate()
    panel = sk.monitor()
    opened = rate() + rate()
    panel.close()
    ratios.append(opened / (closed + rate()))
error = statistics.stdev(ratios) / len(ratios) ** 0.5
print(f"the open panel costs {1 - statistics.mean(ratios):.1%} of throughput (± {error:.1%})")
print(f"one refresh, once a second, takes {statistics.median(spent) * 1000:.1f} ms")
"""

with tempfile.TemporaryDirectory() as work, kernel() as notebook:
    archive = crops(photographs(sys.argv[1]), 4000, (178, 218), f"{work}/faces.zip")
    print(notebook.run(f"work, archive = {work!r}, {archive!r}\n{CELL}", timeout=600))
