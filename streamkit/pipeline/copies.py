"""Copies of samples that a transform may overwrite."""

import copy

import numpy as np
import torch
from PIL import Image

from streamkit.util.nesting import leaves, replaced


def detached(sample: object, everything: bool) -> object:
    """A sample whose arrays are all writable. With `everything`, it shares nothing with this."""
    if not everything:
        for path, value in list(leaves(sample)):
            if isinstance(value, np.ndarray) and not value.flags.writeable:
                sample = replaced(sample, path, value.copy())
        return sample
    # A deep copy of a tensor would take along all of the storage that it is a view of.
    copies = {
        id(value): value.clone() if isinstance(value, torch.Tensor) else value.copy()
        for _, value in leaves(sample)
        if isinstance(value, torch.Tensor | Image.Image)
    }
    return copy.deepcopy(sample, copies)
