import pickle

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import streamkit as sk
from tests.loading.programs import (
    NUMBERS,
    TRAINER_RESUMES_ON_CPU_RANKS,
    accelerate_run,
    lightning_run,
    plain,
    sampled,
    trainer_run,
)
from tests.ranks import torchrun

lightning = pytest.importorskip("lightning")
accelerate = pytest.importorskip("accelerate")
pytest.importorskip("transformers")

STAGES = "fit", "validate", "test", "predict"


def test_lightning_runs_every_stage_as_with_a_dataloader(tmp_path):
    theirs, ours = (lightning_run(plain(kind), tmp_path) for kind in (DataLoader, sk.Loader))
    assert [ours[stage] for stage in STAGES] == [theirs[stage] for stage in STAGES]
    assert sorted(ours["0"]) == sorted(ours["1"]) == NUMBERS and ours["0"] != ours["1"]


def test_lightning_predicts_every_sample_in_the_loaders_own_order(tmp_path):
    seen = lightning_run(lambda _: sk.Loader(NUMBERS, 4, order="reverse", drop_last=True), tmp_path)
    assert seen["test"] == NUMBERS[:0:-1] and seen["predict"] == NUMBERS[::-1]


def test_a_prediction_writer_is_told_the_indices():
    told = []

    class Writer(lightning.pytorch.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, *more):
            told.append((prediction.tolist(), list(indices)))

    class Echo(lightning.LightningModule):
        def forward(self, batch):
            return batch

    trainer = lightning.Trainer(accelerator="cpu", logger=False, callbacks=Writer())
    trainer.predict(Echo(), sk.Loader(NUMBERS, 8, True))
    assert len(told) == 3 and all(batch == indices for batch, indices in told)


@pytest.mark.parametrize("step, save_every", [(6, None), (6, 2), (8, 2)])
def test_lightning_resumes_where_it_was(tmp_path, step, save_every):
    make = plain(sk.Loader, seed=0)
    whole = lightning_run(make, tmp_path, 3, save_every=save_every)
    rest = lightning_run(make, tmp_path / "again", 3, tmp_path / f"step={step}.ckpt")
    assert (rest.get("0", []), rest["1"], rest["2"]) == (
        [],
        whole["1"][4 * (step - 6) :],
        whole["2"],
    )


def test_a_loader_that_is_made_anew_follows_lightnings_epoch(tmp_path):
    make = plain(sk.Loader, seed=0)
    anew = lightning_run(make, tmp_path, 3, reload_dataloaders_every_n_epochs=1)
    assert anew == lightning_run(make, tmp_path, 3) and anew["0"] != anew["1"] != anew["2"]


def test_lightning_saves_and_resumes_with_an_iterable_dataset(tmp_path):
    class Counting(IterableDataset):
        def __iter__(self):
            return iter(NUMBERS)

    def run(kind):
        make, folder = lambda _: kind(Counting(), batch_size=4), tmp_path / kind.__name__
        return lightning_run(make, folder), lightning_run(make, folder, 3, folder / "step=6.ckpt")

    assert run(sk.Loader) == run(DataLoader)


@pytest.mark.parametrize("make", [plain, sampled])
def test_accelerate_does_what_it_does_with_a_dataloader(make):
    assert accelerate_run(make(sk.Loader)) == accelerate_run(make(DataLoader))


def test_lightning_overfits_a_few_batches(tmp_path):
    def run(kind):
        return lightning_run(plain(kind), tmp_path, overfit_batches=2)

    assert run(sk.Loader) == run(DataLoader)


def test_accelerate_saves_the_place_of_a_stateful_loader(tmp_path):
    def prepared():
        config = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
        return accelerator, accelerator.prepare(sk.Loader(NUMBERS, 4, True))

    accelerator, loader = prepared()
    next(batches := iter(loader))
    accelerator.save_state(tmp_path)
    accelerator, loader = prepared()
    accelerator.load_state(tmp_path)
    torch.testing.assert_close(list(loader), list(batches))


def test_a_prepared_loader_is_still_ours():
    accelerator, loader = accelerate.Accelerator(cpu=True), sk.Loader(NUMBERS, 4, True)
    assert accelerator.prepare(loader) is loader and isinstance(loader, sk.Loader)
    batches = iter(loader)
    next(batches)
    copy = pickle.loads(pickle.dumps(loader))
    copy.load_state_dict(loader.state_dict())
    torch.testing.assert_close(list(copy), list(batches))


def test_the_trainer_trains_evaluates_and_resumes(tmp_path):
    theirs, ours = trainer_run(DataLoader, tmp_path / "a"), trainer_run(sk.Loader, tmp_path)
    assert ours["evaluated"] == theirs["evaluated"] == NUMBERS
    assert sorted(sum(ours["trained"], [])) == sorted(sum(theirs["trained"], []))
    rest = trainer_run(sk.Loader, tmp_path / "b", tmp_path / "checkpoint-9", draws=5)
    assert rest["trained"] == ours["trained"][9:]


@pytest.mark.slow
def test_all_three_on_two_ranks(tmp_path):
    ranks = torchrun("loading/programs.py", 2, tmp_path)

    def together(run, stage):
        return sorted(number for seen in ranks for number in seen[run][stage])

    for stage in ("0", "1", "validate", "test", "predict"):
        assert together("lightning ours", stage) == NUMBERS
        assert sorted(set(together("lightning torch", stage))) == NUMBERS
    for seen in ranks:
        assert seen["lightning sampler ours"] == seen["lightning sampler torch"]
        assert seen["reloaded"]["0"] != seen["reloaded"]["1"] == seen["resumed"]["1"]
        for run in ("accelerate", "accelerate sampler", "accelerate split", "accelerate batches"):
            assert seen[f"{run} ours"] == seen[f"{run} torch"], run
        assert seen["accelerate ours"]["trained"] == NUMBERS
        ours, theirs = seen["trainer ours"], seen["trainer torch"]
        assert ours["evaluated"] == theirs["evaluated"] == NUMBERS
        assert list(map(len, ours["trained"])) == list(map(len, theirs["trained"]))
        if TRAINER_RESUMES_ON_CPU_RANKS:
            assert seen["trainer resumed"]["trained"] == ours["trained"][9:]
    first_epoch = [
        n for seen in ranks for batch in seen["trainer ours"]["trained"][:4] for n in batch
    ]
    assert set(first_epoch) == set(NUMBERS)
