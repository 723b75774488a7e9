import time

import numpy as np

import streamkit as sk


def test_caches_give_way_before_the_guard_raises():
    sk.configure(disk=0)
    data = sk.CachedDataset([np.ones(10_000_000, np.uint8)] * 30)
    assert sum(1 for _ in data) == 30
    with sk.guard(limit=sk.usage().process + 50e6):
        mine = []
        for _ in range(20):
            mine.append(np.ones(10_000_000, np.uint8))
            time.sleep(0.03)
        time.sleep(0.3)
        assert data._cache.ram.size < 170e6
