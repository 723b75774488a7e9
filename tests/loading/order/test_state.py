import itertools
import json
import os
import random
import shutil
import signal
import time

import psutil
import pytest
import torch
from torchvision import transforms as T

import streamkit as sk
from tests.data import class_images, write_zip
from tests.waiting import until

ORDERS = "default reverse random sorted sorted_reverse laplace:3 laplace:.7 bucketed balanced"
AUGMENT = T.Compose([T.RandomCrop(8), T.RandomHorizontalFlip(), T.ToTensor()])


def jitter(image):
    return AUGMENT(image) + random.random()


def stream(loader, epochs):
    for _ in range(epochs):
        for images, labels in loader:
            yield images.numpy().tobytes(), labels.tolist()


@pytest.mark.parametrize("order", ORDERS.split())
@pytest.mark.parametrize("seed", range(2))
def test_stopping_at_any_batch_and_resuming_changes_nothing(small_zip, order, seed):
    rng = random.Random(f"{order}{seed}")
    data = sk.ImageDataset(small_zip, AUGMENT if seed else jitter)
    options = {
        "order": order,
        "batch_size": rng.randint(5, 9),
        "drop_last": rng.random() < 0.3,
        "partition_epoch": rng.choice([1, 2]),
        "max_length": rng.choice([None, 40]),
    }
    if options["max_length"] or order.startswith(("sorted", "laplace", "bucketed")):
        options["lengths"] = [rng.randint(1, 9) for _ in range(30)]
    loader = sk.Loader(data, num_workers=0, **options)
    states, whole = [loader.state_dict()], []
    for batch in stream(loader, 2):
        whole.append(batch)
        states.append(json.loads(json.dumps(loader.state_dict())))
    for stop, state in enumerate(states):
        resumed = sk.Loader(data, num_workers=rng.choice([0, 0, 0, 1, 2]), **options)
        resumed.load_state_dict(state)
        assert list(stream(resumed, 2 - state["epoch"])) == whole[stop:]


def test_prefetched_batches_do_not_count_and_skipped_ones_are_not_decoded(small_zip):
    loader = sk.Loader(sk.ImageDataset(small_zip), 5, True, num_workers=2)
    batches = iter(loader)
    list(itertools.islice(batches, 4))
    state = loader.state_dict()
    assert (state["epoch"], state["position"]) == (0, 20) and len(json.dumps(state)) < 200
    resumed = sk.Loader(data := sk.ImageDataset(small_zip, cache=False), 5, True)
    resumed.load_state_dict(state)
    resumed.set_epoch(0)  # as frameworks do
    assert len(list(resumed)) == 2 and data.stats.misses == 10


def test_another_batch_size_goes_on_from_the_same_sample():
    loader = sk.Loader(range(20), 3, True, num_workers=0)
    first = next(batches := iter(loader))
    other = sk.Loader(range(20), 8, True, num_workers=0)
    other.load_state_dict(loader.state_dict())
    rest = list(other)
    assert len(first) == 3 and [len(batch) for batch in rest] == [8, 8, 1]
    assert torch.equal(torch.cat(rest), torch.cat(list(batches)))


def test_which_states_are_refused(small_zip, tmp_path):
    data = sk.ImageDataset(small_zip)
    state = sk.Loader(data, 4, True).state_dict()
    moved = sk.ImageDataset(shutil.copy(small_zip, tmp_path / "moved.zip"))
    sk.Loader(moved, 4, True).load_state_dict(state)
    namesakes = sk.ImageDataset(write_zip(tmp_path / "b.zip", class_images(size=(9, 9))))
    for other in (namesakes, data.subset(range(29)), data.subset(range(29, -1, -1)), range(30)):
        with pytest.raises(ValueError, match="another dataset"):
            sk.Loader(other, 4, True).load_state_dict(state)
    with pytest.raises(ValueError, match="order 'random', not 'default'"):
        sk.Loader(data, 4).load_state_dict(state)
    with pytest.raises(ValueError, match="later streamkit"):
        sk.Loader(data, 4, True).load_state_dict(state | {"version": 2})
    for junk in ({}, None, {"loader": state}, state | {"position": -1}):
        with pytest.raises(ValueError, match="not what state_dict"):
            sk.Loader(data, 4, True).load_state_dict(junk)


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batched", [False, True])
def test_stateful_data_loader(workers, batched):
    torchdata = pytest.importorskip("torchdata.stateful_dataloader")

    def make():
        if batched:
            how = {"batch_sampler": sk.Sampler(range(10), batch_size=4)}
        else:
            how = {"sampler": sk.Sampler(range(10)), "batch_size": 4}
        return torchdata.StatefulDataLoader(range(10), num_workers=workers, **how)

    loader, whole, marks = make(), [], []
    for epoch in range(3):
        for batch in loader:
            whole.append(batch.tolist())
            marks.append((loader.state_dict(), epoch, len(whole)))
        marks.append((loader.state_dict(), epoch + 1, len(whole)))
    for state, epoch, done in marks[:6]:
        (resumed := make()).load_state_dict(state)
        assert [batch.tolist() for _ in range(epoch, 3) for batch in resumed] == whole[done:]


def test_an_interrupt_leaves_no_worker_and_the_place_is_kept(tmp_path):
    main, armed = os.getpid(), tmp_path / "armed"
    armed.touch()
    delivered = tmp_path / "delivered"

    class Slow:
        def __len__(self):
            return 20

        def __getitem__(self, index):
            if index == 6 and armed.exists():
                until(delivered.exists)
                os.kill(main, signal.SIGINT)
                time.sleep(60)
            return index

    loader, seen = sk.Loader(Slow(), 2, num_workers=2), []
    before = set(psutil.Process().children())
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            for batch in loader:
                seen += batch.tolist()
                if len(seen) == 6:
                    delivered.touch()
    finally:
        signal.signal(signal.SIGINT, handler)
    assert set(psutil.Process().children()) <= before
    armed.unlink()
    loader.load_state_dict(loader.state_dict())
    assert seen + [int(i) for batch in loader for i in batch] == list(range(20))


def test_folds_start_anywhere_with_the_same_splits(small_zip):
    data = sk.ImageDataset(small_zip)
    whole = [(fold.index, list(fold.val.keys)) for fold in sk.folds(data, 3)]
    assert [(fold.index, list(fold.val.keys)) for fold in sk.folds(data, 3, start=2)] == whole[2:]
    with pytest.raises(ValueError, match="0 to 4"):
        sk.folds(data, start=6)


@pytest.mark.parametrize("library", ["albumentations", "monai"])
def test_pipelines_with_their_own_generators_are_reseeded(tmp_path, library):
    if library == "monai":
        M = pytest.importorskip("monai.transforms")
        noise = T.Compose([T.ToTensor(), M.Compose([M.RandGaussianNoise(1.0)])])
    else:
        A = pytest.importorskip("albumentations")
        noise = A.Compose([A.GaussNoise(p=1), A.ToTensorV2()], seed=1)
    (image,) = class_images(1).values()
    twins = write_zip(tmp_path / "a.zip", {f"{i}.png": image for i in range(6)})
    data = sk.ImageDataset(twins, noise)
    runs = [list(stream(sk.Loader(data, seed=1, num_workers=n), 2)) for n in (0, 2)]
    assert runs[0] == runs[1] and len({pixels for pixels, _ in runs[0]}) == 12
    wrapped = torch.utils.data.ConcatDataset([torch.utils.data.Subset(data, range(6))])
    assert len({pixels for pixels, _ in stream(sk.Loader(wrapped), 2)}) == 12


def test_lightning_starts_at_the_loaded_place():
    lightning = pytest.importorskip("lightning")
    seen = []

    class Model(lightning.LightningModule):
        def training_step(self, batch, step):
            seen.append(batch.tolist())

        def configure_optimizers(self):
            return None

    loader, resumed = (sk.Loader(range(12), 3, True, num_workers=0) for _ in range(2))
    next(batches := iter(loader))
    resumed.load_state_dict(loader.state_dict())
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    lightning.Trainer(accelerator="cpu", max_epochs=2, **quiet).fit(Model(), resumed)
    assert seen == [batch.tolist() for batch in (*batches, *loader)]


def test_setting_the_epoch_under_way_keeps_a_samplers_place():
    next(indices := iter(sampler := sk.Sampler(range(9))))
    sampler.set_epoch(0)  # Lightning does so after the workers have taken their first indices
    assert indices.state_dict()["position"] == 1


class Uneven:
    def __iter__(self):
        yield from ([0, 1], [2], [3, 4, 5], [6])


def distributed():
    sampler = torch.utils.data.DistributedSampler(range(12), 1, 0)
    return sk.Loader(range(12), 2, sampler=sampler)


@pytest.mark.parametrize("make", [distributed, lambda: sk.Loader(range(7), batch_sampler=Uneven())])
def test_resuming_follows_a_samplers_own_epoch_and_batches(make):
    loader, resumed = make(), make()
    if make is distributed:
        loader.sampler.set_epoch(5)
    batches = iter(loader)
    list(itertools.islice(batches, 2))
    resumed.load_state_dict(loader.state_dict())
    rest = [batch.tolist() for batch in batches]
    assert rest and [batch.tolist() for batch in resumed] == rest
