"""What an order needs to know about a dataset, ours or anyone's."""

from typing import Any

import numpy as np
from torch.utils.data import Subset

from streamkit.datasets import lengths, splits
from streamkit.datasets.base import BaseDataset
from streamkit.datasets.cached import catalog_of
from streamkit.datasets.labels import UNLABELLED
from streamkit.errors import LabelError


class Facts:
    """Lengths, classes and a fingerprint, none of which loads a sample."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self.count = unwrapped(dataset), len(dataset)

    def lengths(self, given: Any) -> np.ndarray:
        dataset = self._dataset
        if isinstance(dataset, BaseDataset):
            return dataset.lengths(given)
        if given is None:
            given = getattr(dataset, "lengths", None)
            given = given() if callable(given) else given
        if given is None or isinstance(given, str) or callable(given):
            raise LabelError(
                f"The lengths of a {type(dataset).__name__}'s samples are not known. "
                "Pass lengths= an array with one number for each."
            )
        return lengths.checked(given, self.count, int)

    def classes(self) -> np.ndarray:
        """Classes numbered without gaps. A sample with several tags counts as its rarest."""
        targets = catalog_of(self._dataset).targets
        tags = targets.ndim == 2 and np.isin(targets, (0, 1)).all()
        if not tags and (targets.dtype.kind != "i" or (targets == UNLABELLED).all()):
            raise LabelError(
                'order="balanced" needs class labels in dataset.targets, and this dataset has '
                "none. Give it labels, or choose another order."
            )
        return np.unique(splits.strata_of(targets, 1), return_inverse=True)[1]

    def fingerprint(self) -> str:
        """Keys, labels and file sizes: the same after the data is moved or downloaded again."""
        dataset = self._dataset
        digest = catalog_of(dataset).digest()
        if isinstance(dataset, BaseDataset):
            for source, members in dataset._files_of(dataset._rows):
                digest.update(source._sizes[members].astype("<i8").tobytes())
        return digest.hexdigest()[:16]


def unwrapped(dataset: Any) -> Any:
    """Torch's ``Subset`` of one of our datasets as a view, which keeps the fast path."""
    if type(dataset) is Subset and isinstance(inner := unwrapped(dataset.dataset), BaseDataset):
        return dataset if inner._is_overridden() else inner.subset(dataset.indices)
    return dataset
