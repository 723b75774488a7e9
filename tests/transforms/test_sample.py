"""Roles: every value moves as what it is, or the user is told."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import streamkit as sk
from tests.data import encoded, nifti, npy, picture, write_zip

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:The transform `ToTensor")

PHOTO = np.array(picture(0, (16, 12)))
MASK = PHOTO[..., 0] // 64
BOXES = np.array([[1, 2, 5, 7], [0, 3, 9, 4]], np.float32)
MIRRORED = [[11, 2, 15, 7], [7, 3, 16, 4]]
FILES = {
    "0.png": encoded(Image.fromarray(PHOTO)),
    "0_seg.png": encoded(Image.fromarray(MASK)),
    "0.mask.npy": npy(MASK),
    "0.boxes.npy": npy(BOXES),
    "0.boxes.json": json.dumps(BOXES.tolist()).encode(),
    "0.first.npy": npy(PHOTO.transpose(2, 0, 1)),
    "0.last.npy": npy(PHOTO),
}
LIBRARIES = ["v2", "albumentations", "monai"]


@pytest.fixture
def load(tmp_path):
    def make(fields, **options):
        fields = {"x": sk.Field("{key}.png"), **fields}
        folder = {n: d for n, d in FILES.items() if n != "0_seg.png" or "_seg" in str(fields)}
        return sk.StreamDataset(write_zip(tmp_path / "a.zip", folder), fields, **options)

    return make


def mirror(library, keys=("x", "m")):
    if library == "v2":
        return v2.Compose([v2.RandomHorizontalFlip(1)])
    if library == "monai":
        return pytest.importorskip("monai.transforms").Flipd(keys, 1)
    A = pytest.importorskip("albumentations")
    return A.Compose([A.HorizontalFlip(p=1)])


def unchanged(library):
    if library == "monai":
        return pytest.importorskip("monai.transforms").CenterSpatialCropd(("x", "m"), (12, 16))
    if library == "v2":
        return v2.Compose([v2.CenterCrop((12, 16)), v2.ToPureTensor()])
    return pytest.importorskip("albumentations").Resize(12, 16)


def pixels(value):
    array = np.array(value.tolist()).squeeze()
    return array.transpose(1, 2, 0) if len(array) == 3 else array


def assert_mirrored(sample, image="x", mask="m"):
    assert np.array_equal(pixels(sample[image]), PHOTO[:, ::-1])
    assert np.array_equal(pixels(sample[mask]), MASK[:, ::-1])


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("prepared_by", [None, *LIBRARIES])
@pytest.mark.parametrize(
    "field",
    [
        sk.Field("{key}_seg.png", decode="mask"),
        sk.Field("{key}_seg.png", role="mask"),
        sk.Field("{key}.mask.npy", role="mask"),
    ],
)
def test_a_mask_keeps_its_role_through_prepare_and_the_cache(load, field, prepared_by, library):
    prepare = prepared_by and unchanged(prepared_by)
    data = load({"m": field}, prepare=prepare, transform=mirror(library))
    assert_mirrored(data[0])
    assert_mirrored(data[0])
    assert data.stats.hits == 1


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_mask_made_in_prepare_follows(load, library):
    prepare = lambda sample: {**sample, "m": tv_tensors.Mask(MASK)}  # noqa: E731
    data = load({}, prepare=prepare, transform=mirror(library))
    assert_mirrored(data[0])
    assert_mirrored(data[0])


@pytest.mark.parametrize("library", ["v2", "albumentations"])
@pytest.mark.parametrize("make", [np.array, torch.tensor, lambda mask: mask.astype(float)])
def test_a_bare_array_on_the_images_grid_follows_and_is_named(load, library, make):
    data = load({}, prepare=lambda s: {**s, "m": make(MASK)}, transform=mirror(library))
    with pytest.warns(UserWarning, match="role of 'm' is not known.*moved with it.*role="):
        assert_mirrored(data[0])
    assert_mirrored(data[0])


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("pattern", ["{key}.boxes.npy", "{key}.boxes.json"])
def test_what_is_left_behind_is_named_even_from_a_worker(load, library, pattern):
    transform = mirror(library, "x")
    data = load({"b": pattern}, transform=transform)
    with pytest.raises(sk.LabelError, match="'b'.*would stay as it is"):
        list(sk.Loader(data, collate_fn=lambda samples: samples[0], num_workers=1))
    with pytest.raises(sk.LabelError, match="'bbox'.*would stay as it is"):
        sk.CachedDataset([{"x": picture(0), "bbox": [1, 2, 3, 4]}], transform)[0]
    plain = load({"b": sk.Field(pattern, role="plain")}, transform=transform)
    assert np.array_equal(plain[0]["b"], BOXES)


@pytest.mark.parametrize("library", ["v2", "albumentations"])
@pytest.mark.parametrize("pattern", ["{key}.boxes.npy", "{key}.boxes.json"])
@pytest.mark.parametrize("name", ["b", "bboxes"])
def test_boxes_move_as_boxes(load, library, pattern, name):
    data = load({name: sk.Field(pattern, role="boxes")}, transform=mirror(library))
    for _ in range(2):
        np.testing.assert_allclose(data[0][name].tolist(), MIRRORED, atol=1e-4)


def test_a_box_that_leaves_the_image_keeps_its_row_unless_the_pipeline_drops_labels_too(load):
    A = pytest.importorskip("albumentations")
    fields, crop = {"b": sk.Field("{key}.boxes.npy", role="boxes")}, [A.Crop(6, 0, 16, 12)]
    kept = load(fields, transform=A.Compose(crop))[0]["b"]
    np.testing.assert_allclose(kept, [[0, 0, 0, 0], [0, 3, 3, 4]], atol=1e-4)
    for notation in ("pascal_voc", "coco", "yolo"):
        transform = A.Compose(crop, A.BboxParams(notation, ["names"]))
        sample = load(fields, prepare=lambda s: {**s, "names": ["p", "q"]}, transform=transform)[0]
        np.testing.assert_allclose(sample["b"], [[0, 3, 3, 4]], atol=1e-4)
        assert list(sample["names"]) == ["q"]


@pytest.mark.parametrize("library", ["v2", "albumentations"])
def test_typed_boxes_keep_their_format(library):
    boxes = tv_tensors.BoundingBoxes([[1.0, 2, 4, 5]], format="XYWH", canvas_size=(12, 16))
    target = {"boxes": boxes, "labels": torch.tensor([3, 1])}
    _, moved = sk.CachedDataset([(Image.fromarray(PHOTO), target)], mirror(library))[0]
    assert moved["boxes"].round().tolist() == [[11, 2, 4, 5]] and moved["labels"].tolist() == [3, 1]
    assert moved["boxes"].format == boxes.format


@pytest.mark.parametrize("library", ["v2", "albumentations"])
@pytest.mark.parametrize("pattern", ["{key}.first.npy", "{key}.last.npy"])
def test_a_lone_array_is_the_image_and_vectors_stay(load, library, pattern):
    prepare = lambda sample: {"row": torch.arange(16.0), **sample}  # noqa: E731
    data = load({"x": pattern}, target=lambda key: [1.0, 0, 0], prepare=prepare)
    sample = data.with_transform(mirror(library))[0]
    assert np.array_equal(pixels(sample["x"]), PHOTO[:, ::-1])
    assert sample["target"].tolist() == [1, 0, 0] and sample["row"].tolist() == list(range(16))


@pytest.mark.parametrize("loader", [lambda data: [data[0]], lambda data: sk.Loader(data)])
def test_to_tensor_gives_floats_for_the_image_alone(load, loader):
    steps = v2.Compose([v2.ToTensor(), v2.Normalize([0.5], [0.5]), v2.RandomHorizontalFlip(1)])
    for transform in (steps, v2.Compose(steps.transforms[::-1][:1] + steps.transforms[:2])):
        (sample,) = loader(load({"m": sk.Field("{key}_seg.png", "mask")}, transform=transform))
        np.testing.assert_allclose(pixels(sample["x"]), PHOTO[:, ::-1] / 127.5 - 1, atol=1e-5)
        assert np.array_equal(pixels(sample["m"]), MASK[:, ::-1])


def test_a_mask_never_blends_and_colour_steps_leave_it_alone(load):
    steps = [v2.ToImage(), v2.Resize((30, 40)), v2.ToDtype(torch.float32, True), v2.RandomInvert(1)]
    data = load({"m": sk.Field("{key}.mask.npy", role="mask")}, transform=v2.Compose(steps))
    assert torch.equal(data[0]["m"], v2.Resize((30, 40))(tv_tensors.Mask(MASK)))


@pytest.mark.parametrize("step", [v2.ConvertImageDtype(), v2.ToDtype(torch.float32, True)])
def test_a_batchs_masks_have_the_type_that_v2_gives_them(step):
    sample = tv_tensors.Image(PHOTO.transpose(2, 0, 1)), tv_tensors.Mask(MASK)
    (batch,) = sk.Loader(sk.CachedDataset([sample], step))
    torch.testing.assert_close(
        [value[0] for value in batch], [value.data for value in step(sample)]
    )


def test_v1_refuses_to_leave_a_mask_behind(load):
    with pytest.raises(TypeError, match="RandomCrop.*'x', 'm'.*v2"):
        load({"m": sk.Field("{key}_seg.png", "mask")}, transform=v1.RandomCrop(4))
    with pytest.raises(TypeError, match=r"sample\[0\], sample\[1\].*v2"):
        sk.CachedDataset([(Image.fromarray(PHOTO), MASK)], v1.RandomHorizontalFlip())[0]


def test_albumentations_still_checks_that_sizes_agree():
    data = sk.CachedDataset([{"image": PHOTO, "mask": MASK[:6]}], mirror("albumentations"))
    with pytest.raises(ValueError, match="differ in height and width"):
        data[0]


def test_monai_says_which_mask_its_keys_leave_out(load):
    M = pytest.importorskip("monai.transforms")
    fields = {"m": sk.Field("{key}_seg.png", "mask")}
    apart = [M.Resized("x", (6, 8)), M.Resized("m", (6, 8), mode="nearest")]
    assert load(fields, transform=M.Compose(apart))[0]["m"].shape == (1, 6, 8)
    with pytest.raises(sk.LabelError, match="RandFlipd does not have 'm'"):
        load(fields, transform=M.Compose([*apart, M.RandFlipd("x")]))[0]


@pytest.mark.parametrize("dtype", ["int16", "uint8", "uint16", "float64"])
@pytest.mark.parametrize("suffix", ["nii", "npy"])
def test_monai_gets_what_its_own_loader_gives(tmp_path, dtype, suffix):
    M = pytest.importorskip("monai.transforms")
    volume = np.arange(120, dtype=dtype).reshape(4, 5, 6)
    file = tmp_path / f"0.{suffix}"
    file.write_bytes(nifti(volume, np.diag([2.0, 1, 1, 1])) if suffix == "nii" else npy(volume))
    steps = M.Compose([M.ShiftIntensityd("v", 200.5), M.RandFlipd("v", 1, 1)])
    expected = steps(M.LoadImaged("v", ensure_channel_first=suffix == "nii")({"v": file}))["v"]
    data = sk.StreamDataset(tmp_path, {"v": f"{{key}}.{suffix}"}, transform=steps)
    for _ in range(2):
        assert data[0]["v"].dtype == expected.dtype and data[0]["v"].tolist() == expected.tolist()
    assert data.stats.misses == 1


def test_a_role_must_be_known():
    with pytest.raises(ValueError, match="role='label'.*mask, boxes"):
        sk.Field("{key}.npy", role="label")


def test_v1_with_unknown_code_refuses_to_leave_a_mask_behind(load):
    transform = v1.Compose([v1.ToTensor(), v1.Lambda(lambda image: image.flip(-1))])
    with pytest.raises(TypeError, match="v2"):
        load({"m": sk.Field("{key}_seg.png", "mask")}, transform=transform)


@pytest.mark.parametrize(
    "rest, step",
    [
        (("id", tv_tensors.Mask(MASK)), v2.RandomHorizontalFlip(1)),
        ([None, [3, tv_tensors.Mask(MASK)]], v2.RandomVerticalFlip(1)),
        ({"labels": tv_tensors.Mask([1, 2])}, v2.ToPureTensor()),
        (tv_tensors.Mask(MASK), v2.ToDtype({torch.Tensor: torch.float32, "others": None}, True)),
    ],
)
def test_samples_that_v2_understands_come_out_as_from_v2(rest, step):
    sample = (torch.from_numpy(PHOTO).permute(2, 0, 1), rest)
    data = sk.CachedDataset([sample], step)
    assert repr(data[0]) == repr(data[0]) == repr(step(sample))


def test_a_sample_without_pictures_is_converted_as_written():
    assert (
        sk.CachedDataset([(torch.arange(4), 1)], v2.ToDtype(torch.half))[0][0].dtype is torch.half
    )


def test_additional_targets_of_another_kind_do_not_share_a_cache():
    A = pytest.importorskip("albumentations")
    data = sk.CachedDataset([{"image": PHOTO, "other": MASK * 60}])
    for like in ("image", "mask"):
        data.transform = transform = A.Compose([A.Resize(5, 7)], additional_targets={"other": like})
        assert np.array_equal(data[0]["other"], transform(image=PHOTO, other=MASK * 60)["other"])


def test_the_users_code_sees_the_info_of_the_users_image():
    (image := Image.fromarray(PHOTO)).info["note"] = "kept"
    data = sk.CachedDataset([(image, 0)], v1.ToTensor())
    data[0]
    data.transform = v1.Compose([v1.RandomHorizontalFlip(0), lambda image: image.info])
    assert data[0][0] == data[0][0] == {"note": "kept"}


def test_monai_leaves_the_users_own_values_as_they_are():
    M = pytest.importorskip("monai.transforms")
    planes, mask = torch.from_numpy(PHOTO).permute(2, 0, 1), tv_tensors.Mask(MASK)
    steps = M.Compose([M.EnsureType(track_meta=False), M.RandFlip(1, 0)])
    data = sk.CachedDataset([planes], steps)
    assert data[0].tolist() == data[0].tolist() == planes.flip(1).tolist()
    sample = sk.CachedDataset([{"x": planes, "m": mask}], M.ScaleIntensityd("x"))[0]
    assert repr(sample["m"]) == repr(mask)
    with pytest.raises(ValueError, match="channels first.*channel_dim=-1"):
        sk.CachedDataset([Image.fromarray(PHOTO)], M.EnsureChannelFirst(channel_dim=-1))[0]


def lambda_pipelines():
    from monai import transforms as M

    def image_only(image):
        assert not isinstance(image, tuple | int)
        return image

    return [
        v1.Compose([v1.Lambda(image_only), v1.ToTensor()]),
        v1.Compose([image_only, v1.ToTensor()]),
        v2.Compose([v2.Lambda(image_only), v2.ToImage()]),
        M.Compose([M.Lambda(image_only), M.ScaleIntensity()]),
    ]


@pytest.mark.parametrize("number", range(4))
def test_a_lambda_among_a_librarys_steps_gets_the_image(number):
    data = sk.CachedDataset([(picture(0), 3)], lambda_pipelines()[number])
    for _ in range(2):
        image, label = data[0]
        assert (tuple(image.shape), label) == ((3, 30, 40), 3)


@pytest.mark.parametrize("as_array", [False, True])
def test_both_images_of_a_pair_are_treated_alike(as_array):
    import albumentations as A

    image = np.array(picture(0)) if as_array else picture(0)
    pairs = [(image, image.copy(), 1)]
    first, second, _ = sk.CachedDataset(pairs, A.Compose([A.InvertImg(p=1), A.Normalize()]))[0]
    assert np.array_equal(first, second)
    with pytest.raises(TypeError, match="one image alone"):
        sk.CachedDataset(pairs, v1.ToTensor())[0]


def test_a_tensor_keeps_its_layout_and_range_in_albumentations_or_is_refused():
    import albumentations as A

    planes = torch.arange(3 * 6 * 8.0).view(3, 6, 8)
    flipped = sk.CachedDataset([{"x": planes, "y": 1}], A.Compose([A.HorizontalFlip(p=1)]))[0]
    assert torch.equal(flipped["x"], planes.flip(-1))
    with pytest.raises(ValueError, match="RandomBrightnessContrast would clip.*up to 143"):
        sk.CachedDataset([(planes, 1)], A.Compose([A.RandomBrightnessContrast(p=1)]))[0]


def test_roles_follow_fields_that_prepare_renames(tmp_path):
    path = write_zip(tmp_path / "a.zip", {"a.png": encoded(picture(0))})
    steps = v1.Compose([v1.Resize(4), v1.ToTensor()])
    expected = sk.StreamDataset(path, {"image": "{key}.png"}, transform=steps)[0]["image"]
    for prepare in (lambda s: {"x": s["image"]}, lambda s: {"x": s["image"].clone()}):
        data = sk.StreamDataset(path, {"image": "{key}.png"}, prepare=prepare, transform=steps)
        assert torch.equal(data[0]["x"], expected)


def test_an_image_processors_fields_take_the_images_place_in_a_dict(tmp_path):
    processor = pytest.importorskip("transformers").ViTImageProcessor(size=8)
    path = write_zip(tmp_path / "a.zip", {"a.png": encoded(picture(0))})
    data = sk.StreamDataset(path, {"image": "{key}.png"}, transform=processor)
    expected = processor(picture(0), return_tensors="pt")["pixel_values"]
    for _ in range(2):
        torch.testing.assert_close(next(iter(sk.Loader(data)))["pixel_values"], expected)
        torch.testing.assert_close(data[0]["pixel_values"], expected[0])


def test_an_array_of_sixteen_bits_is_scaled_by_its_own_range():
    steps = v2.Compose([v2.RandomCrop(6), v2.ToDtype(torch.float32, scale=True)])
    deep, expected = np.full((9, 9, 3), 13107, np.uint16), torch.full((3, 6, 6), 0.2)
    torch.testing.assert_close(sk.CachedDataset([(deep, 0)], steps)[0][0], expected)
    with pytest.warns(UserWarning, match="The role of"):
        image, mask = sk.CachedDataset([(deep, deep[..., 0])], steps)[0]
    torch.testing.assert_close(image, expected)
    assert mask.dtype is torch.int32 and mask.unique().tolist() == [13107]


def test_an_array_of_sixteen_bits_is_mirrored_with_its_mask():
    deep, mask = np.arange(243, dtype=np.uint16).reshape(3, 9, 9) * 200, np.eye(9, dtype=np.uint8)
    flip = v2.RandomHorizontalFlip(1)
    alone = sk.CachedDataset([(deep, 0)], flip)[0][0]
    pair = sk.CachedDataset([{"image": deep, "mask": tv_tensors.Mask(mask)}], flip)[0]
    assert alone.dtype is pair["image"].dtype is torch.uint16
    assert alone.tolist() == pair["image"].tolist() == deep[..., ::-1].tolist()
    assert pair["mask"].tolist() == mask[:, ::-1].tolist()
