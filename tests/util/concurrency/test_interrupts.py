"""An interrupt arrives wherever it lands, and leaves everything usable."""

import functools
import gc
import io
import itertools
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import warnings
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as T
from torchvision.transforms import v2

import streamkit as sk
from streamkit.sources import storage
from streamkit.util.concurrency import interrupts
from tests.data import class_images, write_folder, write_zip
from tests.forks import in_a_child, until_nothing_is_left
from tests.hosting import hosting
from tests.waiting import until

POINTS = int(os.environ.get("STREAMKIT_INTERRUPTS", 25))
TURNED = T.Compose([T.RandomRotation(30), T.ToTensor()])


def anywhere(frame, event):
    return event in ("call", "c_return")


def where_blocks_end():
    """The moment before a ``with`` cleans up, which no ``finally`` covers. Once for each line."""
    seen = set()

    def is_a_place(frame, event):
        if event != "call" or frame.f_code.co_name not in ("__exit__", "close"):
            return False
        line = frame.f_back.f_code, frame.f_back.f_lasti
        is_new = line not in seen
        seen.add(line)
        return is_new

    return is_a_place


def run_and_press(work, point, is_a_place=anywhere):
    """Press stop at the `point`th place where Python looks for a signal. Counts those places."""
    places, owner = itertools.count(), os.getpid()

    def profile(frame, event, argument):
        # Python 3.10 skips a generator's ``finally`` if this raises as it resumes. No signal can.
        if sys.version_info < (3, 11) and event == "call" and frame.f_lasti >= 0:
            return
        if is_a_place(frame, event) and next(places) == point and os.getpid() == owner:
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(profile)
    try:
        work()
    finally:
        sys.setprofile(None)
    return next(places)


def everything(loader):
    loader.set_epoch(0)
    return torch.cat([images for images, _ in loader]).numpy().tobytes()


def opening(path, url, folder):
    table = folder / "labels.csv"
    table.write_text("id,label\n" + "".join(f"{i:04},{i % 2}\n" for i in range(12)))

    def work():
        os.utime(path)  # so that it is indexed again
        data = sk.ImageDataset(path, labels=table)
        first = data[0][0].sum()
        data.close()
        return first, data.targets.tolist()

    return work


def loading(source, transform, **options):
    data = sk.ImageDataset(source, transform)
    loader = sk.Loader(data, 3, True, seed=0, **options)

    def work():
        data.close()
        return everything(loader)

    return work


def releasing(path, url, folder):
    loader = sk.Loader(sk.ImageDataset(path), 3, seed=0, num_workers=2)

    def work():
        first = next(batches := iter(loader))[0]
        sk.configure(memory="1MB")
        sk.release()
        sk.configure(memory="100MB")
        return first.sum(), next(batches)[0].sum()

    return work


def downloading(path, url, folder):
    def work():
        (folder / "copy.zip").unlink(missing_ok=True)
        return sk.download(url, folder / "copy.zip").read_bytes()

    return work


def streaming(path, url, folder):
    sk.configure(disk=0)
    return loading(url, None, num_workers=2)


class Own(torch.utils.data.Dataset):
    def __init__(self, path):
        self.transform, self.targets = TURNED, [0, 1, 0]
        with zipfile.ZipFile(path) as archive:
            self.files = [archive.read(name) for name in archive.namelist()[:3]]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image = Image.open(io.BytesIO(self.files[index]))
        return self.transform(image) * 2, self.targets[index]


def caching(path, url, folder):
    own = Own(path)

    def work():
        data = sk.CachedDataset(own)
        return [data[index][0].shape for index in (0, 1, 2, 0, 1, 2)], list(data.targets)

    return work


def sampling(path, url, folder):
    own = Own(path)

    def work():
        sampler = torch.utils.data.WeightedRandomSampler([1, 1, 1], 3)
        return everything(sk.Loader(sk.CachedDataset(own), 2, sampler=sampler, seed=0))

    return work


def comparing_splits(path, url, folder):
    for split in ("train", "val"):
        write_folder(folder / "data" / split, class_images(6))
    return lambda: sk.ImageDataset(folder / "data" / "val").classes


def packing(path, url, folder):
    return lambda: sk.pack([np.arange(3), b"a"], folder / "packed.zip").read_bytes()


WORK = {
    "opening": opening,
    "here": lambda path, *_: loading(path, TURNED, num_workers=0),
    "threads": lambda path, *_: loading(path, TURNED, num_workers=2),
    "processes": lambda path, *_: loading(path, lambda x: np.array(x), num_workers=2),
    "remote": streaming,
    "releasing": releasing,
    "downloading": downloading,
}


@pytest.fixture
def host(tmp_path):
    members = {name: data + bytes(40_000) for name, data in class_images(12).items()}
    write_zip(tmp_path / "a.zip", members)
    with hosting(tmp_path) as running:
        yield running


@pytest.mark.parametrize("name", WORK)
def test_wherever_it_lands(name, host, tmp_path):
    def press_at_many_points():
        if name == "releasing":
            gc.freeze()  # or each release would go through all that the other tests have left
        work = WORK[name](tmp_path / "a.zip", f"{host.url}/a.zip", tmp_path)
        expected, places, pressed = work(), run_and_press(work, -1), 0
        state = torch.get_rng_state()
        for point in random.Random(0).sample(range(places), POINTS):
            try:
                if run_and_press(work, point) > point:
                    time.sleep(5)  # for one that a finalizer swallowed
                    pytest.fail(f"the interrupt at {point} was lost")
            except KeyboardInterrupt as error:
                sys.last_value, pressed = error, pressed + 1  # as a notebook keeps it
            if name != "releasing":  # whose iterator is in the traceback, and may go on
                until_nothing_is_left()
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            assert work() == expected, point
        assert torch.equal(torch.get_rng_state(), state)
        assert not torch.overrides.has_torch_function((torch.ones(1),))
        return pressed

    # Each start of workers searches all the objects that earlier tests have left. The limit is
    # under pytest's own, which would not show where the child is stuck.
    assert in_a_child(press_at_many_points, 60 + 6 * POINTS) > POINTS / 2


@pytest.mark.parametrize("work_on", [opening, comparing_splits, caching, sampling, packing])
def test_where_a_block_ends(work_on, small_zip, tmp_path):
    def press_at_each():
        gc.freeze()
        work = work_on(small_zip, None, tmp_path)
        expected, pressed, filters = work(), 0, list(warnings.filters)
        for point in range(run_and_press(work, -1, where_blocks_end())):
            try:
                if run_and_press(work, point, where_blocks_end()) > point:
                    time.sleep(5)
                    pytest.fail(f"the interrupt at {point} was lost")
            except KeyboardInterrupt as error:
                sys.last_value, pressed = error, pressed + 1
            assert sys.gettrace() is None
            assert warnings.filters == filters
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            assert work() == expected
            torch.manual_seed(point)
            state = torch.get_rng_state()
            sys.last_value = None  # what it had left undone would be done now
            gc.collect()
            assert torch.equal(torch.get_rng_state(), state)
        return pressed

    assert in_a_child(press_at_each) > 3


@pytest.mark.parametrize("name", ["opening", "sample", "threads", "processes", "downloading"])
def test_while_a_host_stalls(name, host, tmp_path):
    url = f"{host.url}/a.zip"
    sk.configure(disk=0)
    data = sk.ImageDataset(url, (lambda x: np.array(x)) if name == "processes" else None)
    data.close()
    work = {
        "opening": lambda: sk.open(url),
        "sample": lambda: data[5],
        "downloading": lambda: sk.download(url, tmp_path / "copy.zip"),
    }.get(name, lambda: list(sk.Loader(data, 2, num_workers=2)))
    host.delay, is_stalling = 100, multiprocessing.Event()

    def tell_the_child():
        until(lambda: host.active)
        is_stalling.set()

    def press():
        is_stalling.wait()
        os.kill(os.getpid(), signal.SIGINT)

    def press_meanwhile():
        threading.Thread(target=press).start()
        with pytest.raises(KeyboardInterrupt):
            work()
        until_nothing_is_left()

    threading.Thread(target=tell_the_child).start()
    in_a_child(press_meanwhile, 30)
    assert host.active


class Calling:
    """A dataset, a transform or a sampler that does nothing but call `action`."""

    def __init__(self, action):
        self.action = action

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.action()

    def __call__(self, image):
        return self.action()

    def __iter__(self):
        yield 0
        yield self.action()


def with_transform(transform, path):
    own = Own(path)
    own.transform = transform
    return own


USERS_CODE = {
    "a dataset": lambda code, path: sk.CachedDataset(code)[0],
    "its transform": lambda code, path: sk.CachedDataset(with_transform(code, path))[0],
    "prepare": lambda code, path: sk.ImageDataset(path, prepare=code)[0],
    "a cached function": lambda code, path: sk.cached(lambda: code(None))(),
    "a sampler": lambda code, path: list(sk.Loader(range(2), sampler=code)),
    "what is packed": lambda code, path: sk.pack(code, path.with_name("packed.zip")),
}


@pytest.mark.parametrize("name", USERS_CODE)
def test_it_is_not_held_back_in_the_users_code(name, small_zip):
    def press():
        signal.raise_signal(signal.SIGINT)
        small_zip.with_name("went on").touch()
        return 1

    with pytest.raises(KeyboardInterrupt):
        USERS_CODE[name](Calling(press), small_zip)
    assert not small_zip.with_name("went on").exists()


def test_nor_in_a_step_that_is_tried_on_an_image_and_its_mask():
    class Step(torch.nn.Module):
        def forward(self, image, mask):
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                time.sleep(0.05)
                return image, mask
            held_back.append(image)
            return image, mask

    class Pairs(Calling):
        def __getitem__(self, index):
            return self.action(torch.zeros(3, 4, 4), torch.zeros(4, 4))

    held_back = []
    sk.CachedDataset(Pairs(v2.Compose([v2.RandomHorizontalFlip(), Step()])))[0]
    assert not held_back


def test_code_that_catches_one_interrupt_gets_the_next():
    @sk.cached
    def count_presses():
        caught = 0
        for _ in range(3):
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                caught += 1
                time.sleep(0.05)
        return caught

    assert in_a_child(count_presses) == 3


def test_none_is_lost_while_a_file_is_opened_for_a_library(small_zip):
    def press_everywhere():
        work()
        for point in range(run_and_press(work, -1)):
            with pytest.raises(KeyboardInterrupt):
                run_and_press(work, point)
                time.sleep(5)

    work = functools.partial(storage.as_file, storage.LocalFile(str(small_zip), "small.zip"))
    in_a_child(press_everywhere)


def test_an_interrupted_pack_leaves_the_earlier_one(tmp_path, monkeypatch):
    earlier = sk.pack([b"a"], tmp_path / "packed.zip").read_bytes()
    monkeypatch.setattr(os, "fsync", lambda fd: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        sk.pack([b"b"], tmp_path / "packed.zip")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [earlier]


def test_an_iterator_goes_on_with_the_batch_that_was_awaited():
    presses = [3]

    def collate(numbers):
        if numbers == presses:
            presses.clear()
            signal.raise_signal(signal.SIGINT)
        return numbers[0]

    batches, seen = iter(sk.Loader(range(6), collate_fn=collate, num_workers=0)), []
    with pytest.raises(KeyboardInterrupt):
        seen.extend(batches)
    assert [*seen, *batches] == list(range(6))


def test_a_second_interrupt_gets_through_a_shield(monkeypatch):
    monkeypatch.setattr(interrupts, "_INSISTING", 0.01)
    reached = []
    with pytest.raises(KeyboardInterrupt), interrupts.shielded():
        for press in (1, 2):
            signal.raise_signal(signal.SIGINT)
            reached.append(press)
            time.sleep(0.02)
    assert reached == [1]


@pytest.mark.parametrize("by", ["an interrupt", "the guard"])
def test_a_shield_is_taken_down_wherever_it_is_hit(by):
    def fail():
        raise KeyboardInterrupt

    def work():
        with interrupts.shielded():
            pass

    def press_everywhere():
        if by == "the guard":
            signal.raise_signal = lambda number: interrupts.when_exposed(fail)
        work()
        for point in range(run_and_press(work, -1)):
            with pytest.raises(KeyboardInterrupt) as kept:
                run_and_press(work, point)
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler, kept
            with pytest.raises(KeyboardInterrupt):
                interrupts.when_exposed(fail)

    in_a_child(press_everywhere)


def test_a_handler_that_is_set_behind_a_shield_can_pass_interrupts_on():
    try:
        with interrupts.shielded():
            earlier = signal.signal(signal.SIGINT, lambda *arguments: earlier(*arguments))
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
