"""Samples into a batch, as torch's ``default_collate`` does, without holding both in full."""

import contextlib
import contextvars
import dataclasses
import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate, get_worker_info

from streamkit.decode.roles import Role, SampleRate, role_by_type
from streamkit.loading.devices import is_plain
from streamkit.transforms.tail import Allocate

# Samples and batches are of whatever types the user's code deals in.
Collate = Callable[[list[Any]], Any]


Axis = int | tuple[int, ...]


# From this size, each array is freed as soon as it has been copied into the batch.
_LARGE = 4 << 20
# The usual types that NumPy has too.
_SHARED_DTYPES = (
    torch.uint8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.half,
    torch.float,
    torch.double,
)


_allocate: contextvars.ContextVar[Allocate | None] = contextvars.ContextVar("stack", default=None)


@contextlib.contextmanager
def stacking_into(allocate: Allocate | None) -> Iterator[None]:
    """Have this thread's batches stacked in memory from `allocate`."""
    token = _allocate.set(allocate)
    try:
        yield
    finally:
        _allocate.reset(token)


def stack(samples: Iterable[object]) -> Any:
    """A loader's ``collate_fn`` when it is given none."""
    return collate(list(samples), by_position)


def stack_with_gaps(samples: Iterable[object]) -> Any:
    """The default for our own datasets: as `stack`, but a field that some lack stays a list."""
    return collate(list(samples), by_position, allows_gaps=True)


def by_position(position: int) -> str:
    return f"sample {position} of the batch"


@dataclasses.dataclass(frozen=True)
class Unbatched:
    """What ``batch_size=None`` does to a batch of one sample."""

    convert: Callable[[Any], Any]

    def __call__(self, samples: list[Any]) -> Any:
        return self.convert(samples[0])


def collate(values: list[Any], name: Callable[[int], str], allows_gaps: bool = False) -> Any:
    """Stack samples, emptying `values`. `name` names the sample at a position."""
    absent = next((at for at, value in enumerate(values) if value is None), None)
    if absent is not None and allows_gaps:
        return list(values)
    if absent is not None:
        raise TypeError(
            f"{name(absent)} is None or holds None, which cannot be put in a batch. Give a value "
            "in its place, or pass a collate_fn that leaves such samples out."
        )
    first = values[0]
    if type(first) is dict:
        del first
        return _collate_fields(values, name, allows_gaps)
    if type(first) in (tuple, list):
        _require_alike([len(value) for value in values], "lengths", name)
        parts = [list(part) for part in zip(*values, strict=True)]
        del first
        values.clear()
        # Torch leaves text as it finds it, which here is in a tuple.
        return [
            tuple(part) if _is_text(part) else collate(part, name, allows_gaps) for part in parts
        ]
    if isinstance(first, Image.Image):
        raise TypeError(
            f"{name(0)} is still a PIL image, which cannot be put in a batch. "
            "End the transform with ToTensor(), or pass a collate_fn."
        )
    if isinstance(first, np.ndarray | torch.Tensor) and not getattr(first, "is_nested", False):
        _require_alike([_shape_of(value) for value in values], "shapes", name)
        least = _LARGE if _allocate.get() is None else 1
        if all(_is_large_and_like(one, first, least) for one in values):
            del first
            return _stack_and_free(values)
    with _outside_the_worker():
        return default_collate(values)


def _collate_fields(
    samples: list[Any], name: Callable[[int], str], allows_gaps: bool
) -> dict[Hashable, Any]:
    """The fields of the first sample. As in torch, further fields of the others are left out."""
    fields = list(samples[0])
    for position, sample in enumerate(samples):
        if lacking := [field for field in fields if field not in sample]:
            raise KeyError(
                f"Samples in one batch have different fields: {name(0)} has {lacking[0]!r} and "
                f"{name(position)} does not."
            )
    columns = {field: [sample[field] for sample in samples] for field in fields}
    del sample
    samples.clear()
    for column in columns.values():
        if isinstance(column[0], SampleRate):
            _require_one_rate(column, name)
    for field, column in columns.items():
        if type(column[0]) is list and len({len(one) for one in column if type(one) is list}) > 1:
            raise ValueError(
                f"The lists in {field!r} differ in length within one batch, so they cannot be "
                "stacked. Pass collate_fn=sk.pad_collate, which leaves them as lists. If they are "
                'rows of a table, group_rows="each" gives a sample for each instead.'
            )
    return {field: collate(column, name, allows_gaps) for field, column in columns.items()}


def _is_text(values: list[object]) -> bool:
    return all(isinstance(value, str | bytes) for value in values)


def _shape_of(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))


def fits_numpy(value: object) -> TypeGuard[torch.Tensor]:
    """Whether a value is a plain tensor, of a type that NumPy has too."""
    return type(value) is torch.Tensor and value.dtype in _SHARED_DTYPES and is_plain(value)


def _is_large_and_like(value: Any, first: Any, least: int) -> bool:
    """Whether `value` is a plain array or tensor of `least` bytes or more, of the first's type."""
    holds_numbers = fits_numpy(value) or (type(value) is np.ndarray and value.dtype.kind in "iuf")
    return holds_numbers and value.nbytes >= least and value.dtype == first.dtype


def _require_one_rate(rates: list[int | None], name: Callable[[int], str]) -> None:
    for position, rate in enumerate(rates):
        if rate not in (None, rates[0]):
            raise ValueError(
                f"One batch mixes audio rates: {name(0)} is at {rates[0]} Hz and {name(position)} "
                f"at {rate} Hz. Resample them: sk.Field(pattern, rate=16000)."
            )


def _stack_and_free(values: list[Any]) -> torch.Tensor:
    first = _as_array(values[0])
    batch = (_allocate.get() or np.empty)((len(values), *first.shape), first.dtype)
    del first
    for position in range(len(values)):
        batch[position], values[position] = _as_array(values[position]), None
    return torch.from_numpy(batch)


def _as_array(value: np.ndarray | torch.Tensor) -> np.ndarray:
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else value


def _require_alike(found: Sequence[object], what: str, name: Callable[[int], str]) -> None:
    for position, value in enumerate(found):
        if value != found[0]:
            raise ValueError(
                f"Samples in one batch have different {what}: {name(0)} has {found[0]} and "
                f"{name(position)} has {value}. Make them alike with size= or a transform such as "
                "Resize((224, 224)), or pass collate_fn=sk.pad_collate."
            )


def pad_collate(
    samples: Sequence[Any],
    *,
    axis: Axis | Mapping[Any, Axis] | None = None,
    value: float | Mapping[Any, float] = 0,
) -> Any:
    """Pad each array at its end to the longest in the batch, and give the real lengths.

    For dicts, the lengths of ``"audio"`` are under ``"audio_lengths"``. For tuples, each array's
    lengths follow the other items. Text and lists are left as they are.

    Args:
        axis: The axis to pad, or several; a dict gives it by field. Default: the last for audio,
            the last two for images and masks, and otherwise the first.
        value: What to pad with; a dict gives it by field.

    Example::

        loader = sk.Loader(clips, order="bucketed", max_length=60, collate_fn=sk.pad_collate)
        masks = functools.partial(sk.pad_collate, value={"mask": 255})
    """
    first = samples[0]
    if not isinstance(first, Mapping):
        rows = [dict(enumerate(s if isinstance(s, tuple | list) else [s])) for s in samples]
        return list(pad_collate(rows, axis=axis, value=value).values())
    arrays: dict[Hashable, object] = {}
    lengths = {}
    for field, item in first.items():
        column = [sample[field] for sample in samples]
        along = axis.get(field) if isinstance(axis, Mapping) else axis
        if along is None:
            along = _usual_axis(first, field)
        axes = (along,) if isinstance(along, int) else tuple(along)
        if all(_has_axes(one, axes) for one in column) and not str(field).endswith("_affine"):
            fill = value.get(field, 0) if isinstance(value, Mapping) else value
            arrays[field], sizes = _padded(column, axes, fill, field)
            lengths[f"{field}_lengths"] = sizes[:, 0] if isinstance(along, int) else sizes
        elif isinstance(item, list):
            arrays[field] = column
    # One value stands for each finished field, so that the rest is checked and stacked as usual.
    rest = [{**sample, **dict.fromkeys(arrays, np.zeros(()))} for sample in samples]
    names = [f"sample {sample.get('key', at)!r}" for at, sample in enumerate(samples)]
    return {**collate(rest, names.__getitem__, allows_gaps=True), **arrays, **lengths}


def _usual_axis(sample: Mapping[Hashable, object], field: Hashable) -> Axis:
    if isinstance(sample.get(f"{field}_rate"), SampleRate):
        return -1
    return (-2, -1) if role_by_type(sample[field]) in (Role.IMAGE, Role.MASK) else 0


def _has_axes(value: object, axes: tuple[int, ...]) -> bool:
    if not isinstance(value, np.ndarray | torch.Tensor):
        return False
    return all(-value.ndim <= axis < value.ndim for axis in axes)


def _padded(
    arrays: list[np.ndarray | torch.Tensor], axes: tuple[int, ...], fill: float, field: Hashable
) -> tuple[torch.Tensor, torch.Tensor]:
    tensors = [torch.as_tensor(array).as_subclass(torch.Tensor) for array in arrays]
    first = tensors[0]
    fixed = [at for at in range(first.ndim) if at not in axes and at - first.ndim not in axes]
    for other in tensors:
        if other.ndim != first.ndim or any(other.shape[at] != first.shape[at] for at in fixed):
            raise ValueError(
                f"Field {field!r} has the shapes {tuple(first.shape)} and {tuple(other.shape)}, "
                f"but only axis {', '.join(map(str, axes))} is padded. Choose the axes with "
                "functools.partial(sk.pad_collate, axis=...); for audio, pass mono=True to Field."
            )
    shapes = torch.tensor([tensor.shape for tensor in tensors])
    dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
    if not dtype.is_floating_point and torch.tensor(fill).to(dtype).item() != fill:
        dtype = torch.int64 if isinstance(fill, int) else torch.float32  # -100 in a uint8 mask
    batch = torch.full(
        (len(tensors), *shapes.amax(0).tolist()), fill, dtype=dtype, device=first.device
    )
    for row, tensor in zip(batch, tensors, strict=True):
        row[tuple(map(slice, tensor.shape))] = tensor
    return batch, shapes[:, list(axes)]


@contextlib.contextmanager
def _outside_the_worker() -> Iterator[None]:
    """Hide from torch that this is a worker, or it would collate into /dev/shm."""
    if (info := get_worker_info()) is None:
        yield
        return
    set_worker_info(None)
    try:
        yield
    finally:
        set_worker_info(info)


def set_worker_info(info: object) -> None:
    if module := torch_worker_module():
        module._worker_info = info  # noqa: SLF001


def torch_worker_module() -> Any:
    """The private module behind ``get_worker_info``, for torch has no public way to set that."""
    return sys.modules.get("torch.utils.data._utils.worker")
