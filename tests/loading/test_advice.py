"""Loader.explain(). Stages are slow by sleeping, so that their order does not depend on load."""

import re
import time

import pytest
from torchvision import transforms as T

import streamkit as sk
from streamkit.loading.advice import PassTimes, advise
from tests.data import Made, class_images, write_zip
from tests.hosting import hosting

pytestmark = pytest.mark.usefixtures("no_collector")


def denoise(image):
    time.sleep(0.03)
    return image


def explained(data, passes=1, step=0.0, **options):
    loader = sk.Loader(data, 10, **options)
    for _ in range(passes):
        for _ in loader:
            time.sleep(step)
    text = loader.explain()
    return dict(reversed(m) for m in re.findall(r"([\d.]+) ms a sample +(.*)", text)), text


@pytest.mark.parametrize("workers", [0, 2])
def test_every_stage_is_timed_by_name_also_in_workers(small_zip, workers):
    steps = T.Compose([T.Resize(16), denoise, T.RandomRotation(9), T.ToTensor(), T.Normalize(0, 1)])
    stages, text = explained(sk.ImageDataset(small_zip, steps), num_workers=workers, device="cpu")
    assert stages.keys() == {
        *("read", "decode", "cache", "Resize(16)", "denoise", "RandomRotation"),
        *("collate", "ToTensor + Normalize", "transfer"),
    }
    assert next(iter(stages)) == "denoise" and float(stages["denoise"]) >= 30
    assert text.startswith("30 samples in") and "caching denoise. If it is not random" in text


def test_the_model_is_the_limit(small_zip):
    _, text = explained(sk.ImageDataset(small_zip), passes=2, step=0.3)
    assert text.endswith("the model is the limit.")


def test_a_cache_that_is_filling_too_small_or_missing(small_zip):
    def prepared(**options):
        return sk.ImageDataset(small_zip, prepare=denoise, **options)

    sk.configure(disk=0)
    assert "filling the cache" in explained(prepared())[1]
    assert "Leave out cache=False" in explained(prepared(cache=False))[1]
    stages, text = explained(Made(20, denoise))
    assert next(iter(stages)) == "read (Made[index])" and "sk.CachedDataset" in text
    sk.configure(memory="40kB")
    assert "a larger budget" in explained(prepared(), passes=2)[1]


def test_a_slow_host_calls_for_a_local_copy(tmp_path):
    write_zip(tmp_path / "a.zip", class_images(20, size=(700, 700)))
    with hosting(tmp_path) as host:
        data = sk.ImageDataset(f"{host.url}/a.zip", size=8)
        host.delay = 1
        stages, text = explained(data)
    assert next(iter(stages)) == "read" and "a local copy" in text


@pytest.mark.parametrize("fast, brief", [(False, "try fast=True"), (True, "lighten ColorJitter")])
def test_fast_is_advised_only_where_it_is_off(small_zip, fast, brief):
    data = sk.ImageDataset(small_zip, T.Compose([T.ColorJitter(hue=0.1), T.ToTensor()]), fast=fast)
    list(data)
    times = PassTimes(data.__streamkit_pipeline__())
    times.add(30, 1, 0.8, {"ColorJitter": 0.7, "cache": 0.1})
    assert advise(times).brief == brief


@pytest.mark.parametrize(
    "stage, words",
    [
        ("cache", "a smaller Resize"),
        ("ToTensor", "a smaller Resize"),
        ("collate", "your collate_fn"),
        ("ColorJitter", "Shrink the sample before it"),
    ],
)
def test_there_is_a_next_step_also_where_no_argument_helps(small_zip, stage, words):
    data = sk.ImageDataset(small_zip, T.Compose([T.ColorJitter(hue=0.1), T.ToTensor()]), fast=True)
    list(data)
    times = PassTimes(data.__streamkit_pipeline__())
    times.add(30, 1, 0.8, {stage: 0.8})
    assert words in advise(times).full


def test_prepare_is_not_advised_where_it_runs_on_every_read(small_zip, tmp_path):
    (table := tmp_path / "rows.csv").write_text("id,x\n0000,1\n0000,2\n")
    fields = {"image": "c0/{key}.png"}
    data = sk.StreamDataset(small_zip, fields, table=table, group_rows="each", transform=denoise)
    list(data)
    times = PassTimes(data.__streamkit_pipeline__())
    times.add(2, 1, 0.8, {"denoise": 0.8})
    assert advise(times).brief == "lighten denoise"


def test_a_slow_stream_is_told_to_cache_its_reader():
    times = PassTimes(None, is_stream=True)
    times.add(30, 1, 0.8, {"read": 0.8})
    assert "@sk.cached" in advise(times).full


def test_before_any_pass():
    assert "Nothing has been loaded" in sk.Loader(range(3)).explain()
