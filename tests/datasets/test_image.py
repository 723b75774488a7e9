import copy
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import streamkit as sk
from tests.data import archive_of, class_images, encoded, images, picture, write_folder, write_zip

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
PIPELINES = {
    "v1": T.Compose([T.Resize(72), T.CenterCrop(64), T.ToTensor(), T.Normalize(MEAN, STD)]),
    "v2": v2.Compose(
        [
            v2.Resize(72),
            v2.CenterCrop(64),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, STD),
        ]
    ),
}


def whole(loader):
    return [torch.cat(part) for part in zip(*loader, strict=True)]


@pytest.fixture(scope="module")
def oracle(request, corpus):
    folder = ImageFolder(corpus / "flowers/flower_photos", PIPELINES[request.param])
    return folder, whole(DataLoader(folder, 50))


@pytest.mark.parametrize(
    "oracle, kind",
    [("v1", "folder"), ("v1", "zip"), ("v2", "tar"), ("v2", "gztar")],
    indirect=["oracle"],
)
def test_flowers_equal_image_folder(oracle, kind, tmp_path):
    folder, (pixels, labels) = oracle
    location = archive_of(folder.root, kind, tmp_path)
    data = sk.ImageDataset(location, folder.transform)
    assert data.classes == folder.classes
    assert [key.split("/")[-2:] for key in data.keys] == [p.split("/")[-2:] for p, _ in folder.imgs]
    for loader in (sk.Loader(data, 32), DataLoader(data, 32, num_workers=2)):
        data.close()
        assert (data[0][0] - pixels[0]).abs().max() <= 1e-5
        for expected_misses in (249, 0):
            before = data.stats.misses
            got, got_labels = whole(loader)
            assert data.stats.misses - before == expected_misses
            assert torch.equal(got_labels, labels)
            assert got.dtype == torch.float32 and (got - pixels).abs().max() <= 1e-5


def test_no_transform_gives_uint8_channels_first(small_zip):
    image, label = sk.ImageDataset(small_zip)[0]
    assert type(image) is torch.Tensor and type(label) is int
    assert np.array_equal(image.permute(1, 2, 0), picture(0))


def test_transform_gets_an_rgb_pil_image_cold_and_cached(small_zip):
    data = sk.ImageDataset(small_zip, lambda image: (type(image), image.mode), lambda y: y + 10)
    for _ in range(2):
        (kind, mode), label = data[-1]
        assert issubclass(kind, Image.Image) and (mode, label) == ("RGB", 12)


def test_labels_from_a_function(tmp_path):
    path = write_zip(tmp_path / "a.zip", images(["dog.7.png", "cat.3.png"]))
    data = sk.ImageDataset(path, labels=lambda name: name.split(".")[0])
    assert (data.classes, data.targets.tolist()) == (["cat", "dog"], [0, 1])
    assert sk.ImageDataset(path, labels=lambda name: int(name[4])).targets.tolist() == [3, 7]
    assert sk.ImageDataset(path, labels=lambda name: int(name[4]) / 2)[0][1] == 1.5
    with pytest.raises(sk.LabelError, match="no label for 'dog.7.png'"):
        sk.ImageDataset(path, labels={"cat.3.png": "cat"}.get)


def test_views_share_the_cache(small_zip):
    data = sk.ImageDataset(small_zip, T.Compose([T.Resize(16), T.ToTensor()]))
    list(data)
    view = data.subset([5, 3]).with_transform(T.Compose([T.Resize(16), T.PILToTensor()]))
    assert list(view.keys) == [data.keys[5], data.keys[3]]
    assert torch.equal(view[1][0] / 255, data[3][0])
    assert data.stats.misses == 30
    assert data.with_transform(T.Resize(8))[0][0].size == (10, 8)


def test_subset_takes_masks_and_keys_and_refuses_the_rest(small_zip):
    data = sk.ImageDataset(small_zip)
    assert data.subset(data.targets == 1).targets.tolist() == [1] * 10
    assert list(data.subset(["c2/0002.png"]).keys) == ["c2/0002.png"]
    assert len(data.subset([])) == 0
    with pytest.raises(IndexError, match="30"):
        data.subset([30])
    with pytest.raises(TypeError):
        data.subset([0.5])
    with pytest.raises(sk.LabelError, match="nope"):
        data.subset(["nope"])


def test_replacing_or_editing_the_transform_takes_effect(small_zip):
    data = sk.ImageDataset(small_zip, T.Compose([T.Resize((8, 8)), T.ToTensor()]))
    loader = sk.Loader(data, 30)
    assert whole(loader)[0].shape[-1] == 8
    data.transform.transforms[0].size = (12, 12)
    assert whole(loader)[0].shape[-1] == data[0][0].shape[-1] == 12
    data.transform = T.ToTensor()
    assert whole(loader)[0].shape[-1] == 40


def test_a_subclass_getitem_is_never_bypassed(small_zip):
    class WithIndex(sk.ImageDataset):
        def __getitem__(self, index):
            return *super().__getitem__(index), index

    data = WithIndex(small_zip)
    for loader in (sk.Loader(data, 8), DataLoader(data, 8)):
        assert whole(loader)[2].tolist() == list(range(30))


def test_a_replaced_file_is_not_served_from_the_cache(tmp_path):
    root = write_folder(tmp_path / "d", class_images(4, 2))
    old = sk.ImageDataset(root)
    old[0]
    (root / old.keys[0]).write_bytes(encoded(picture(99, (9, 9))))
    assert sk.ImageDataset(root)[0][0].shape == (3, 9, 9)


def test_copies_work_and_carry_lambdas(small_zip):
    data = sk.ImageDataset(small_zip, target_transform=lambda y: data.classes[y])
    for other in (copy.deepcopy(data), pickle.loads(pickle.dumps(data))):
        assert other[29][1] == "c2" and torch.equal(other[29][0], data[29][0])


@pytest.mark.parametrize("content", [b"", b"<html>", encoded(picture(0), "JPEG")[:-60]])
def test_a_corrupt_image_is_named(tmp_path, content):
    data = sk.ImageDataset(write_zip(tmp_path / "a.zip", {**class_images(4), "c0/x.jpg": content}))
    for read in (list, lambda d: list(sk.Loader(d, 2)), lambda d: list(DataLoader(d, 2))):
        with pytest.raises(sk.SampleError, match=r"a\.zip.*c0/x\.jpg.*on_error"):
            read(data)
    assert list(data.check()) == ["c0/x.jpg"]
    assert data.show().width > 100


@pytest.mark.parametrize("workers", [0, 2])
def test_a_transform_error_keeps_its_type_and_names_the_sample(small_zip, workers):
    class Odd(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")

    def broken(image):
        raise Odd(1, 2)

    with pytest.raises(Odd, match=r"1 and 2.*c0/0000\.png"):
        list(sk.Loader(sk.ImageDataset(small_zip, broken, on_error="skip"), num_workers=workers))


def test_cache_off_and_capped(small_zip):
    for cache, hits in ((False, 0), (3648 * 10, 10), (True, 30)):
        sk.configure(disk=0)
        data = sk.ImageDataset(small_zip, cache=cache)
        list(data), list(data)
        assert data.stats.hits == hits


def test_explain_gives_the_split_and_the_reason(small_zip):
    steps = [T.Resize(16), T.RandomCrop(8), T.RandomHorizontalFlip(), T.ToTensor()]
    lines = sk.ImageDataset(small_zip, T.Compose(steps)).explain().splitlines()
    assert "Resize(16)" in lines[0] and "RandomCrop((8, 8)) is random" in lines[2]
    assert "RandomHorizontalFlip, ToTensor" in lines[3] and "threads" in lines[4]
    assert (
        "calling thread, because of <lambda>" in sk.ImageDataset(small_zip, lambda x: x).explain()
    )


@pytest.mark.parametrize("size", [64, 224])
def test_size_stays_close_to_torchvision(corpus, size):
    folder = corpus / "flowers/flower_photos"
    exact = sk.ImageDataset(
        folder, T.Compose([T.Resize(size), T.CenterCrop(size), T.PILToTensor()])
    )
    pairs = zip(exact, sk.ImageDataset(folder, size=size), strict=True)
    errors = torch.stack([(a[0].float() - b[0]).square().mean() for a, b in pairs])
    psnr = 10 * torch.log10(255**2 / errors)
    assert psnr.median() >= 38 and psnr.min() >= 28


def test_small_jpegs_decoded_together_equal_those_decoded_alone(tmp_path):
    members = {f"{i:02}.jpg": encoded(picture(i, (45, 37)), "JPEG") for i in range(64)}
    members["20.jpg"] = members["20.jpg"][:-200]
    members["40.jpg"] = encoded(picture(0, (30, 50)), "JPEG")
    path = write_zip(tmp_path / "a.zip", members)
    data = sk.ImageDataset(path, size=16, cache=False, on_error="skip")
    with pytest.warns(UserWarning, match=r"20\.jpg"):
        ((together, _),) = sk.Loader(data, 64)
    assert torch.equal(together, torch.stack([image for image, _ in data])) and len(together) == 63


@pytest.mark.parametrize("workers", [0, 1])
def test_a_collate_fn_may_do_anything_with_its_samples(small_zip, workers):
    data, stack = sk.ImageDataset(small_zip, T.ToTensor()), torch.utils.data.default_collate
    ways = [
        stack,
        lambda samples: stack(samples[::-1]),
        lambda samples: stack(samples[:2]),
        lambda samples: stack([samples[0], *((x + 1, y) for x, y in samples[1:])]),
        lambda samples: stack(
            [sample for sample in samples if sample[0].mul_(2).transpose_(1, 2).any()]
        ),
        lambda samples: samples[2],
    ]
    for way in ways:
        got = next(
            iter(DataLoader(data, 3, sampler=[0, 10, 20], collate_fn=way, num_workers=workers))
        )
        expected = way([data[i] for i in (0, 10, 20)])
        assert torch.allclose(got[0], expected[0]) and repr(got[1]) == repr(expected[1])


@pytest.mark.parametrize("name", ["size", "labels", "fast", "root", "classes"])
def test_assigning_what_cannot_take_effect_raises(small_zip, name):
    data = sk.ImageDataset(small_zip, size=8)
    with pytest.raises(AttributeError):
        setattr(data.subset([0]), name, 16)
    data.notes = "of the user's own"
    assert data[0][0].shape == (3, 8, 8)


@pytest.mark.filterwarnings("error")
def test_one_folds_rows_get_no_warning(small_zip):
    keys = list(sk.ImageDataset(small_zip).keys[:5])
    rows = pytest.importorskip("pandas").DataFrame({"id": keys, "label": [0, 1, 0, 1, 0]})
    assert len(sk.ImageDataset(small_zip, labels=rows)) == 5


class WithIndex(sk.ImageDataset):
    def __getitem__(self, index):
        return *super().__getitem__(index), index


class ReadsItsSamples(sk.ImageDataset):
    def __getitem__(self, index):
        return self.samples[index][1]


def test_a_subclass_takes_other_samples_only_if_it_would_follow_them(tmp_path):
    root = write_folder(tmp_path, class_images(6))
    relabelled = [(path, 9) for path, _ in sk.ImageDataset(root).samples]
    data = ReadsItsSamples(root)
    for ignoring, pairs in (WithIndex(root), relabelled), (data, relabelled * 2):
        with pytest.raises(AttributeError, match="pass labels="):
            ignoring.samples = pairs
    data.samples = relabelled
    assert list(data) == [9] * 6


def test_a_part_of_a_subclass_can_be_sliced_and_given_a_transform(tmp_path):
    data = WithIndex(write_folder(tmp_path, class_images(6)))
    part = data.subset([5, 3, 1])[1:]
    part.transform = T.Resize((4, 4))
    assert [(image.size, index) for image, _, index in part] == [((4, 4), 3), ((4, 4), 1)]
    assert part.root == data.root and data[3][0].shape == (3, 30, 40)


@pytest.mark.parametrize("kind", [sk.Loader, DataLoader])
def test_a_target_transform_can_be_replaced_between_passes(tmp_path, kind):
    data = sk.ImageDataset(write_folder(tmp_path, class_images(6)))
    loader, earlier = kind(data, 3), data[:]
    labels = whole(loader)[1]
    data.target_transform = lambda label: label + 10
    assert torch.equal(whole(loader)[1], labels + 10) and earlier.target_transform is None


def test_a_plain_loader_gets_images_of_several_sizes(tmp_path):
    root = write_folder(tmp_path, images(["a/1.png"]) | images(["b/2.png"], (9, 9)))
    (batch,) = DataLoader(sk.ImageDataset(root, T.ToTensor()), 2, collate_fn=list)
    torch.testing.assert_close(batch, list(ImageFolder(root, T.ToTensor())))


def test_a_subclass_may_take_our_images_and_its_labels_from_new_samples(tmp_path):
    class Relabelled(sk.ImageDataset):
        def __getitem__(self, index):
            return super().__getitem__(index)[0], self.samples[index][1]

    data = Relabelled(write_zip(tmp_path / "a.zip", images(["a/1.png", "b/2.png"])))
    data.samples = [(path, 1 - label) for path, label in data.samples]
    assert [label for _, label in data] == [1, 0]
    with pytest.raises(AttributeError, match="pass labels="):
        data.samples = data.samples[::-1]


@pytest.mark.parametrize("kind", [sk.ImageDataset, sk.StreamDataset, sk.CachedDataset])
def test_a_subclass_that_sets_its_transform_too_early_is_told_what_to_do(kind):
    class Early(kind):
        def __init__(self, source, transform):
            self.transform = transform
            super().__init__(source)

    with pytest.raises(AttributeError, match=r"Early sets self.transform before super.*Pass it"):
        Early(np.zeros((2, 8, 8, 3), np.uint8), T.ToTensor())
