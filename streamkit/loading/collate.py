"""Samples into a batch, as torch's ``default_collate`` does, without holding both in full."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import default_collate

from streamkit.loading.identity import incognito

# Samples and batches are of whatever types the user's code deals in.
Collate = Callable[[list[Any]], Any]

# From this size, each array is freed as soon as it has been copied into the batch.
_LARGE = 4 << 20


def stack(samples: Iterable[object]) -> Any:
    """A loader's ``collate_fn`` when it is given none."""
    return collate(list(samples), by_position)


def by_position(position: int) -> str:
    return f"sample {position} of the batch"


@dataclasses.dataclass(frozen=True)
class Unbatched:
    """What ``batch_size=None`` does to a batch of one sample."""

    convert: Callable[[Any], Any]

    def __call__(self, samples: list[Any]) -> Any:
        return self.convert(samples[0])


def collate(values: list[Any], name: Callable[[int], str]) -> Any:
    """Stack samples, emptying `values`. `name` names the sample at a position, for errors."""
    first = values[0]
    if any(value is None for value in values):  # an optional field
        return list(values)
    if isinstance(first, Mapping):
        _require_alike([sorted(map(str, value)) for value in values], "fields", name)
        for key in first:
            if is_audio(first, key):
                _require_one_rate([value[f"{key}_rate"] for value in values], name)
        result = copy.copy(first) if isinstance(first, MutableMapping) else dict(first)
        columns = {key: [value[key] for value in values] for key in first}
        del first, values[:]
        result.update(dict.fromkeys(columns))
        result.update({key: collate(column, name) for key, column in columns.items()})
        return result
    if isinstance(first, tuple | list):
        _require_alike([len(value) for value in values], "lengths", name)
        kind = type(first)
        parts = [list(part) for part in zip(*values, strict=True)]
        del first, values[:]
        stacked = [collate(part, name) for part in parts]
        return kind(*stacked) if hasattr(kind, "_fields") else stacked
    if isinstance(first, Image.Image):
        raise TypeError(
            f"{name(0)} is still a PIL image, which cannot be put in a batch. "
            "End the transform with ToTensor(), or pass a collate_fn."
        )
    if isinstance(first, np.ndarray | torch.Tensor):
        _require_alike([tuple(np.shape(value)) for value in values], "shapes", name)
        plain = type(first) is np.ndarray or (type(first) is torch.Tensor and not first.grad_fn)
        if plain and first.nbytes >= _LARGE and all(v.dtype == first.dtype for v in values):
            del first
            return _stack_and_free(values)
    with incognito():
        return default_collate(values)


def is_audio(sample: Mapping[Hashable, object], field: Hashable) -> bool:
    return isinstance(sample.get(f"{field}_rate"), int) and hasattr(sample[field], "shape")


def _require_one_rate(rates: list[int | None], name: Callable[[int], str]) -> None:
    for position, rate in enumerate(rates):
        if rate not in (None, rates[0]):
            raise ValueError(
                f"One batch mixes audio rates: {name(0)} is at {rates[0]} Hz and {name(position)} "
                f"at {rate} Hz. Resample them: sk.Field(pattern, rate=16000)."
            )


def _stack_and_free(values: list[Any]) -> torch.Tensor:
    batch = None
    for position in range(len(values)):
        value, values[position] = torch.as_tensor(values[position]), None
        if batch is None:
            batch = value.new_empty((len(values), *value.shape))
        batch[position] = value
    assert batch is not None
    return batch


def _require_alike(found: Sequence[object], what: str, name: Callable[[int], str]) -> None:
    for position, value in enumerate(found):
        if value != found[0]:
            raise ValueError(
                f"Samples in one batch have different {what}: {name(0)} has {found[0]} and "
                f"{name(position)} has {value}. Make them alike with size= or a transform such as "
                "Resize((224, 224)), or pass collate_fn=sk.pad_collate."
            )


def map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A batch with `change` applied to every tensor in it."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, PackedSequence):  # its batch sizes must stay on the CPU
        data, sizes, *orders = value
        return PackedSequence(change(data), sizes, *map_tensors(orders, change))
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Mapping):
        moved = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(moved, field.name, map_tensors(getattr(value, field.name), change))
        return moved
    if isinstance(value, Mapping):
        result = copy.copy(value) if isinstance(value, MutableMapping) else dict(value)
        result.update({key: map_tensors(item, change) for key, item in value.items()})
        return result
    if isinstance(value, tuple | list):
        items = [map_tensors(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
