"""The main job on a system like macOS or Windows, made by hiding what Linux has."""

import os

from tests.kernels import run_script

# As sitecustomize, so that spawned workers lack the same things.
HIDE = """
import mmap, multiprocessing, os, pathlib, signal, subprocess, sys
import filelock, psutil, torch  # these are told the truth
for name in "memfd_create pread preadv pwrite sched_getaffinity waitid posix_fallocate".split():
    delattr(os, name)
del mmap.MADV_REMOVE, mmap.MADV_HUGEPAGE, signal.SIGUSR2, os.fork
sys.modules["fcntl"] = None
multiprocessing.set_start_method("spawn")
from streamkit.util import files
files.PROC = pathlib.Path("/no-such-folder")
"""

JOB = """
    import json, pathlib, sys, torch, streamkit as sk
    from torchvision import transforms as T
    from torchvision.datasets import ImageFolder
    from tests.data import archive_of, class_images, write_folder
    from tests.data import cache_of
    from tests.hosting import hosting

    work = pathlib.Path(sys.argv[1])
    folder = write_folder(work / "photos", class_images())
    archive_of(folder, "zip", work)
    with hosting(work) as host:
        archive = sk.download(f"{host.url}/photos.zip", work / "downloads" / "photos.zip")
    steps = [T.Resize(16), T.ToTensor()]
    expected = torch.stack([x for x, _ in ImageFolder(folder, T.Compose(steps))])
    results = []
    sk.configure(disk=0)
    with sk.guard():
        for extra in ([], [lambda x: x]):
            data = sk.ImageDataset(archive, T.Compose(steps + extra))
            for loader in [sk.Loader(data, 8, num_workers=1)] * (1 if extra else 2):
                close = torch.allclose(torch.cat([x for x, _ in loader]), expected, atol=1e-6)
                results.append([close, data.stats.misses, sk.usage().cache > 0])
            in_a_file = cache_of(data).ram.file.path is not None
            sk.release()
            results.append([in_a_file, sk.usage().cache])
    print(json.dumps(results))
"""


def test_without_memfd_fork_pread_flock_or_proc(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(HIDE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    epoch, released = [True, 30, True], [True, 0]
    assert run_script(JOB, tmp_path) == [epoch, epoch, released, epoch, released]
