import numpy as np
import pytest
import torch

import streamkit as sk

VALUES = {
    "many arrays": lambda: [np.full(1100 + n, n, np.float32) for n in range(700)],
    "sparse": lambda: torch.eye(40).to_sparse(),
    "a leaf": lambda: torch.eye(40).requires_grad_(),
}


@pytest.mark.parametrize("kind", VALUES)
def test_unusual_values_come_back_from_the_cache(kind):
    calls = []

    @sk.cached
    def make(kind):
        calls.append(kind)
        return VALUES[kind]()

    make(kind)
    found, expected = make(kind), VALUES[kind]()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert repr(found) == repr(expected) and calls == [kind]
