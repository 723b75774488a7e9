import numpy as np

import streamkit as sk
from streamkit.memory.budget import pressure
from tests.data import cache_of

MB = 1 << 20


class Noise:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return np.random.default_rng(index).random(MB // 8)


def test_a_cache_gives_what_is_asked_of_it_and_stays_right():
    sk.release()
    data = sk.CachedDataset(Noise())
    list(sk.Loader(data, 4))
    pressure.take_from_caches(3 * MB)
    assert cache_of(data).held // MB == 5
    assert all(np.array_equal(data[index], Noise()[index]) for index in range(8))
