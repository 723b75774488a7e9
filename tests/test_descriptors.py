"""However many datasets and shards there are, descriptors do not run out."""

import os
import resource

import psutil
import pytest

import streamkit as sk
from tests.data import class_images, write_zip
from tests.forks import in_a_child
from tests.hosting import hosting

SHARDS = int(os.environ.get("STREAMKIT_SHARDS", 400))
LIMIT = int(os.environ.get("STREAMKIT_DESCRIPTORS", 384))


def test_closed_datasets_hold_none_and_still_work(tmp_path):
    sk.configure(disk="1GB")

    def count():
        kept, counts = [], []
        for number in range(12):
            path = write_zip(tmp_path / f"{number}.zip", class_images(2))
            kept.append(data := sk.ImageDataset(path, cache_key="on disk"))
            list(sk.Loader(data))
            data.close()
            counts.append(psutil.Process().num_fds())
        assert [(len(list(data)), data.stats.misses) for data in kept] == [(2, 2)] * 12
        return counts

    counts = in_a_child(count)
    assert counts[-1] <= counts[1] + 2  # which the watching thread may be reading with


@pytest.mark.parametrize("is_remote", [False, True])
def test_many_shards(tmp_path, is_remote):
    sk.configure(disk="1GB")
    for number in range(SHARDS):
        write_zip(tmp_path / f"{number:04}.zip", {f"{number:04}.txt": f"{number:04}"})

    def read_all():
        resource.setrlimit(resource.RLIMIT_NOFILE, (LIMIT + psutil.Process().num_fds(),) * 2)
        shards = f"{host.url if is_remote else tmp_path}/{{0000..{SHARDS - 1:04}}}.zip"
        data = sk.StreamDataset(shards, {"text": "{key}.txt"})
        return [text for batch in sk.Loader(data, 64, True) for text in batch["text"]]

    with hosting(tmp_path) as host:
        assert sorted(in_a_child(read_all, 200)) == [f"{number:04}" for number in range(SHARDS)]
