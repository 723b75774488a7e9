"""The label that goes beside each image."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch


class Targets(Protocol):
    def one(self, row: int) -> object: ...

    def many(self, rows: np.ndarray) -> object:
        """What collating each row's target would give."""


class ArrayTargets:
    def __init__(self, targets: np.ndarray) -> None:
        self._targets = targets

    def one(self, row: int) -> object:
        target = self._targets[row]
        if target.ndim:
            return torch.from_numpy(target.copy())
        return int(target) if target.dtype.kind == "i" else target

    def many(self, rows: np.ndarray) -> object:
        return torch.from_numpy(self._targets[rows])


@dataclass(frozen=True)
class Labels:
    targets: Targets
    transform: Callable[..., object] | None = None

    def one(self, row: int) -> object:
        target = self.targets.one(row)
        return target if self.transform is None else self.transform(target)


def relabels(labels: Labels | None) -> bool:
    """Whether the user's code runs on each label."""
    return labels is not None and labels.transform is not None
