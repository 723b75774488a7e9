import contextlib
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torchvision import transforms as T
from torchvision import tv_tensors

import streamkit as sk
from streamkit.loading import devices
from streamkit.loading.devices import PinnedBlocks
from streamkit.memory.budget import gpu
from streamkit.transforms.plan import Plan, PlanOptions
from streamkit.transforms.tail import choose_flips
from tests.waiting import until

FLIPS = [T.RandomHorizontalFlip(), T.RandomVerticalFlip()]
TAILS = [
    [T.PILToTensor()],
    [T.ToTensor()],
    [*FLIPS, T.PILToTensor()],
    [*FLIPS, T.ToTensor(), T.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4])],
]
PIPELINES = [
    *TAILS,
    [T.Lambda(lambda image: image), *TAILS[-1]],
    [T.ToTensor(), T.RandomErasing(value="random"), T.Normalize([0.5], [0.5])],
    [T.ToTensor(), T.Lambda(torch.sqrt)],
]


@pytest.mark.parametrize("steps", TAILS)
def test_the_tail_is_the_same_in_torch_and_numpy(steps):
    rng = np.random.default_rng(0)
    tail = Plan(T.Compose(steps), PlanOptions(draws_by_batch=True)).batch_tail("pil", 3)
    pixels = rng.integers(0, 256, (16, 3, 5, 7), np.uint8)
    flips = choose_flips(tail.flips, rng.random((16, 2)))
    in_torch = tail.on_tensor(torch.from_numpy(pixels), torch.from_numpy(flips), tail.factors)
    assert np.array_equal(in_torch.numpy(), tail.apply(pixels, flips, np.empty))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_is_explained():
    with pytest.raises(ValueError, match="needs a GPU"):
        sk.Loader(range(3), device="cuda")


@pytest.fixture
def cuda(monkeypatch):
    """A fake GPU whose tensors stay on the CPU. `events` has what was done, and in which thread."""
    events, pinned, local = [], [], threading.local()

    def note(*what):
        events.append((*what, threading.current_thread() is threading.main_thread()))

    class Stream:
        def __init__(self, device=None):
            note("new stream")

        def record_event(self):
            note("record", event := object())
            return event

        def wait_event(self, event):
            note("wait", event)

    @contextlib.contextmanager
    def on_stream(stream):
        local.stream = stream
        yield
        local.stream = None

    def pin(tensor):
        pinned.append(copy := tensor.clone())
        return copy

    def start_copy(tensor, device):
        assert any(tensor is one for one in pinned) and local.stream not in (None, training)
        note("copy", tensor.dtype, tensor.ndim)
        return tensor.clone()

    training = Stream()
    fakes = {"device_count": lambda: 1, "current_device": lambda: 0, "Stream": Stream}
    fakes |= {"stream": on_stream, "device": contextlib.nullcontext}
    for name, fake in {**fakes, "current_stream": lambda device: training}.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(devices, "_pinned", pin)
    monkeypatch.setattr(
        devices, "_pinned_bytes", lambda shape: torch.empty(shape, dtype=torch.uint8)
    )
    monkeypatch.setattr(devices, "_start_copy", start_copy)
    monkeypatch.setattr(
        devices, "_keep_for", lambda tensor, stream: note("keep", stream is training)
    )
    devices._side_stream.cache_clear()
    events.clear()
    yield types.SimpleNamespace(all=events, of=lambda kind: [e for e in events if e[0] == kind])
    devices._side_stream.cache_clear()


@pytest.mark.parametrize("steps", PIPELINES)
def test_the_order_of_events_on_a_fake_gpu(small_zip, cuda, steps):
    data = sk.ImageDataset(small_zip, T.Compose(steps))
    here, there = (
        sk.Loader(data, 4, True, seed=1, device=name, num_workers=2) for name in ("cpu", "cuda")
    )
    for _ in range(2):
        start = len(cuda.of("record"))
        for step, (batch, expected) in enumerate(zip(there, here, strict=True), 1):
            torch.testing.assert_close(batch, expected, atol=1e-6, rtol=0)
            # The next batch sets off during this step, without being asked for.
            sent = start + min(step + 1, 8)
            until(lambda sent=sent: len(cuda.of("record")) >= sent)
    assert len(cuda.of("new stream")) == 1
    assert not any(in_main for *_, in_main in cuda.of("copy") + cuda.of("record"))
    for wait in cuda.of("wait"):
        assert wait[2] and cuda.all.index(("record", wait[1], False)) < cuda.all.index(wait)
    assert len(cuda.of("wait")) == 16
    assert cuda.of("keep") == [("keep", True, True)] * len(cuda.of("copy"))
    as_bytes = steps is not PIPELINES[-1]
    assert {e[1] for e in cuda.of("copy") if e[2] == 4} == {
        torch.uint8 if as_bytes else torch.float32
    }


def test_any_batch_crosses_from_pinned_memory(cuda):
    samples = [{"x": np.full(3, i), "y": (i, "text")} for i in range(4)]
    batches = list(sk.Loader(samples, 2, device=0, num_workers=0))
    assert batches[1]["x"].tolist() == [[2] * 3, [3] * 3] and len(cuda.of("copy")) == 4


def test_doubles_become_floats_for_mps(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: tensor)
    ((number, count),) = sk.Loader([(0.5, 1)], device="mps", num_workers=0)
    assert (number.dtype, count.dtype) == (torch.float32, torch.int64)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("steps", PIPELINES[3:])
def test_batches_are_made_on_the_cpu_whatever_the_default_device(small_zip, steps, workers):
    data = sk.ImageDataset(small_zip, T.Compose(steps), lambda label: label / 2)
    expected = list(sk.Loader(data, 8, seed=0, num_workers=0))

    def load():
        torch.set_default_device("meta")
        return list(sk.Loader(data, 8, seed=0, num_workers=workers))

    with ThreadPoolExecutor(1) as thread:  # the default is a thread's own, and so ends with it
        torch.testing.assert_close(thread.submit(load).result(), expected)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("steps", PIPELINES)
def test_batches_on_the_gpu_equal_those_on_the_cpu(small_zip, steps):
    data = sk.ImageDataset(small_zip, T.Compose(steps))
    here, there = (sk.Loader(data, 4, True, seed=1, device=name) for name in ("cpu", "cuda"))
    for _ in range(3):
        kept = []
        for batch in there:
            torch.cuda._sleep(10**7)  # a busy GPU is what would expose a buffer used too early
            kept.append(batch)
        for (images, labels), expected in zip(kept, here, strict=True):
            assert images.is_cuda and labels.is_cuda and torch.equal(labels.cpu(), expected[1])
            torch.testing.assert_close(images.cpu(), expected[0], atol=1e-6, rtol=0)


class Padded:
    def __init__(self, values):
        self.values = values

    def to(self, device):
        return Padded(self.values.to(device))


def unusual_batch(samples):
    values = torch.tensor(samples)
    return {
        "sparse": torch.eye(3).to_sparse(),
        "expanded": values.expand(3, -1),
        "mask": tv_tensors.Mask(values[None]),
        "own": [Padded(values)],
    }


def test_only_plain_tensors_cross_on_the_side_stream(cuda, monkeypatch):
    moved = []
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: moved.append(tensor) or tensor)
    (batch,) = sk.Loader(range(2), 2, collate_fn=unusual_batch, device="cuda")
    assert len(cuda.of("copy")) == len(cuda.of("keep")) == 1
    assert len(moved) == 3
    assert type(batch["mask"]) is tv_tensors.Mask


def test_a_gpu_that_is_listed_but_unusable_pins_nothing(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert next(iter(sk.Loader(range(2), 2, pin_memory=True))).tolist() == [0, 1]


@pytest.mark.parametrize("can_be_emptied", [False, True])
def test_pinned_blocks_count_for_as_long_as_torch_keeps_them(monkeypatch, can_be_emptied):
    monkeypatch.setattr(gpu, "empty_pinned_cache", lambda: can_be_emptied)
    blocks, before = PinnedBlocks(), sk.usage().prefetch
    for _ in range(3):
        together = [blocks.count(torch.empty(3 << 20, dtype=torch.uint8)) for _ in range(2)]
        del together
    assert sk.usage().prefetch - before == 8 << 20
    sk.release()
    assert sk.usage().prefetch - before == (0 if can_be_emptied else 8 << 20)
    monkeypatch.setattr(gpu, "empty_pinned_cache", lambda: True)
    blocks.release()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_unusual_values_reach_the_gpu_as_by_their_own_to():
    (batch,) = sk.Loader(range(2), 2, collate_fn=unusual_batch, device="cuda")
    expected = unusual_batch([0, 1])
    assert batch.pop("own")[0].values.is_cuda
    for name, value in batch.items():
        assert value.is_cuda
        assert type(value) is type(expected[name])
        assert torch.equal(value.cpu().to_dense(), expected[name].to_dense())


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_pinned_batches_count_against_the_budget_after_their_loader_has_gone(small_zip):
    (images, _), *_ = sk.Loader(sk.ImageDataset(small_zip, T.ToTensor()), 30, pin_memory=True)
    assert images.is_pinned()
    size = images.nbytes
    del images, _
    assert sk.usage().prefetch >= size
