import multiprocessing
import os
import platform
import time

import pytest
import torch
from torch.utils.data._utils.collate import default_collate_fn_map
from torchvision import transforms as T

import streamkit as sk
from tests.data import Made, encoded, picture, write_zip
from tests.kernels import run_script

PAGES_OF_AN_IMAGE = 3 * 224 * 224 // 4096


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's allocator")
def test_a_batch_is_decoded_into_the_memory_that_the_last_one_freed(tmp_path):
    photograph = encoded(picture(0, (500, 375)), "JPEG")
    archive = write_zip(tmp_path / "a.zip", {f"{n}.jpg": photograph for n in range(640)})
    code = """
        import resource, sys, streamkit as sk
        from torchvision import transforms as T
        steps = T.Compose([T.Resize(224), T.CenterCrop(224), T.ToTensor()])
        loader = sk.Loader(sk.ImageDataset(sys.argv[1], steps), 64, num_workers=0)
        faults = [resource.getrusage(resource.RUSAGE_SELF).ru_minflt for batch in loader]
        print((faults[-1] - faults[-6]) / (5 * 64))
    """
    assert run_script(code, archive) < PAGES_OF_AN_IMAGE / 4


def test_all_workers_start_on_the_first_batches_before_their_size_is_known(tmp_path):
    class Meeting:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            if torch.utils.data.get_worker_info():
                (tmp_path / str(index)).touch()
                for _ in range(2000):
                    if (tmp_path / "1").exists():
                        break
                    time.sleep(0.01)
            return (tmp_path / "1").exists()

    assert all(sk.Loader(sk.CachedDataset(Meeting()), num_workers=2))


def test_first_batches_that_turn_out_not_to_fit_are_dropped():
    class Large:
        def __len__(self):
            return 32

        def __getitem__(self, index):
            return torch.full((2 << 20,), index, dtype=torch.uint8)

    sk.configure(memory="40MB", disk=0)
    others = set(multiprocessing.active_children())
    batches = iter(sk.Loader(sk.CachedDataset(Large(), cache=False), 8, num_workers=4))
    first = next(batches)
    assert set(multiprocessing.active_children()) <= others
    assert torch.cat([one[:, 0] for one in (first, *batches)]).tolist() == list(range(32))


class OnGpu:
    """Like a CUDA tensor, it cannot be made in a forked process."""

    def __init__(self, process, message):
        if process != os.getpid():
            raise RuntimeError(message)
        self.arguments = process, message

    def __reduce__(self):
        return OnGpu, self.arguments


def cached_with_a_label_on_the_gpu(message="Cannot re-initialize CUDA in forked subprocess"):
    transform, process = T.Compose([T.RandomCrop(8), T.ToTensor()]), os.getpid()

    def make(index):
        return transform(picture(index)) * 2, {"where": OnGpu(process, message)}

    return sk.CachedDataset(Made(8, make))


@pytest.fixture
def gpu_labels_collate(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, OnGpu, lambda batch, **_: len(batch))


def test_a_pass_that_streamkit_forked_goes_on_here_if_it_needs_cuda(gpu_labels_collate):
    data = cached_with_a_label_on_the_gpu()
    first, second = (list(sk.Loader(data, 4, seed=0)) for _ in range(2))
    torch.testing.assert_close(second, first)
    assert data.stats.misses == 8


def test_workers_that_were_asked_for_and_other_errors_are_not_tried_again(gpu_labels_collate):
    data, other = cached_with_a_label_on_the_gpu(), cached_with_a_label_on_the_gpu("other")
    list(data), list(other)
    with pytest.raises(RuntimeError, match="CUDA in forked"):
        list(sk.Loader(data, 4, num_workers=2))
    with pytest.raises(RuntimeError, match="other"):
        list(sk.Loader(other, 4))
