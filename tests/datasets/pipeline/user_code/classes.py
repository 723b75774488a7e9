"""Dataset classes as people write them. Each reads with `read`, which counts its calls."""

import collections
import contextlib
import random

import albumentations as A
import cv2
import numpy as np
import timm.data
import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.transforms import functional as F
from torchvision.transforms import v2

reads = []
Item = collections.namedtuple("Item", "image label")


def read(index):
    reads.append(index)
    coarse = np.random.default_rng(index).integers(0, 256, (5, 6, 3), np.uint8)
    return cv2.resize(coarse, (40, 30))


def photo(index):
    return Image.fromarray(read(index))


def outline(index):
    return (np.indices((30, 40)).sum(0) // (7 + index % 5) % 3).astype(np.uint8)


class Own(Dataset):
    """Sample `index` is ``get(self, index)``. Keywords become attributes."""

    def __init__(self, get, count=16, **attributes):
        vars(self).update(attributes, get=get, count=count)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.get(self, index)


def v1(*first, last=()):
    steps = [T.Resize((24, 24)), T.RandomCrop(16), T.RandomRotation(20), T.ToTensor()]
    return T.Compose([*first, *steps, *last])


def album(*last, **options):
    return A.Compose([A.Resize(24, 24), A.RandomCrop(16, 16), A.GaussNoise(), *last], **options)


class Config:
    steps = {"train": v1()}


class TwoViews:
    def __init__(self, transform):
        self.transform = transform

    def __call__(self, image):
        return [self.transform(image) for _ in range(2)]


def moved_with_mask(self, index):
    moved = self.aug(image=read(index), mask=outline(index))
    planes = np.ascontiguousarray(moved["image"].transpose(2, 0, 1)[::-1], dtype=np.float32)
    return {"x": torch.from_numpy(planes) / 255, "y": torch.as_tensor(moved["mask"]).long()[None]}


def makes_tensors(self, index):
    moved = self.aug(image=read(index), mask=outline(index))
    return torch.tensor(moved["image"].transpose(2, 0, 1)).float(), torch.tensor(moved["mask"])


def with_numpy(self, index):
    image = self.aug(image=read(index))["image"]
    planes = np.transpose(np.clip(image, 10, 200), (2, 1, 0)) - np.arange(16.0)
    return np.concatenate([np.sqrt(np.arange(16) + image.T), planes]), np.maximum.reduce(image)


def changed_in_place(self, index):
    image = self.transform(photo(index))
    image -= 0.5
    image[0, :2] = index
    image.clamp_(min=0)
    return torch.cat([image, torch.full((1, 16, 16), float(index))])


def overwritten_between_calls(self, index):
    pixels = read(index)
    first = self.aug(image=pixels)["image"]
    pixels[:10] = 0
    return first, self.aug(image=pixels)["image"]


def by_type(self, index):
    image = self.aug(image=read(index))["image"]
    is_array = isinstance(image, np.ndarray) and not torch.is_tensor(image) and image.ndim == 3
    return image.astype(np.float32) if is_array and image.dtype == np.uint8 else None


def by_type_of_index(self, index):
    if type(index) is torch.Tensor:
        index = index.item()
    return pair(self, index)


def with_boxes(self, index):
    moved = self.aug(image=read(index), bboxes=[[4, 4, 30, 25]], kinds=[index])
    return moved["image"], {"boxes": moved["bboxes"], "kinds": moved["kinds"]}


def with_monai(self, index):
    return self.transform({"image": read(index).transpose(2, 0, 1) / 255, "label": index})


def monai_steps():
    from monai import transforms as M

    return M.Compose([M.Resized("image", (16, 16)), M.RandRotated("image", 0.4, prob=1)])


def then_a_processor(self, index):
    encoded = self.processor(self.augment(photo(index)), return_tensors="pt")
    return {"pixel_values": encoded.pixel_values.squeeze(0), "labels": index}


def processor():
    from transformers import ViTImageProcessor

    return ViTImageProcessor(size={"height": 12, "width": 12})


def pair(self, index):
    return self.transform(photo(index)), index


RECORDED = {
    "v1": lambda: Own(pair, transform=v1()),
    "a lambda among the steps": lambda: Own(
        pair, transform=v1(last=[lambda x: x * torch.rand(())])
    ),
    "timm": lambda: Own(pair, transform=timm.data.create_transform(16, is_training=True)),
    "one step": lambda: Own(pair, transform=T.RandomCrop(8)),
    "Sequential": lambda: Own(
        lambda self, i: self.net(torch.from_numpy(read(i)).permute(2, 0, 1)),
        net=torch.nn.Sequential(T.Resize(20), T.RandomCrop(8)),
    ),
    "in a class's dict": lambda: Own(lambda _, i: Item(Config.steps["train"](photo(i)), i)),
    "two views": lambda: Own(pair, transform=TwoViews(v1())),
    "v2 with a mask": lambda: Own(
        lambda self, i: self.both(photo(i), tv_tensors.Mask(outline(i))),
        both=v2.Compose([v2.Resize(20), v2.RandomCrop(9), v2.ToImage()]),
    ),
    "albumentations": lambda: Own(
        lambda self, i: (self.aug(image=read(i))["image"], outline(i)),
        aug=album(A.Normalize(), A.ToTensorV2()),
    ),
    "nested albumentations": lambda: Own(
        lambda self, i: self.aug(image=read(i))["image"], aug=A.Compose([album(), A.GaussNoise()])
    ),
    "work on an image and a mask": lambda: Own(moved_with_mask, aug=album()),
    "noise like it": lambda: Own(lambda s, i: torch.randn_like(pair(s, i)[0]), transform=v1()),
    "a tensor made afterwards": lambda: Own(makes_tensors, aug=album(A.Normalize())),
    "a mask made a tensor by the transform": lambda: Own(
        lambda s, i: s.aug(image=read(i), mask=outline(i)), aug=album(A.Normalize(), A.ToTensorV2())
    ),
    "a scale for each sample": lambda: Own(
        lambda s, i: pair(s, i)[0] * (1 + (i == 4)), transform=v1()
    ),
    "NumPy's functions": lambda: Own(with_numpy, aug=album()),
    "work in place": lambda: Own(changed_in_place, transform=v1()),
    "an argument overwritten": lambda: Own(overwritten_between_calls, aug=album()),
    "type() before the transform": lambda: Own(by_type_of_index, transform=v1()),
    "a branch by type": lambda: Own(by_type, aug=album()),
    "boxes": lambda: Own(
        with_boxes, aug=album(bbox_params=A.BboxParams("pascal_voc", label_fields=["kinds"]))
    ),
    "MONAI": lambda: Own(with_monai, transform=monai_steps()),
    "then a processor": lambda: Own(
        then_a_processor, augment=T.RandomRotation(30), processor=processor()
    ),
    "one after another": lambda: Own(
        lambda self, i: self.last(self.crop(self.resize(photo(i)))),
        resize=T.Resize(20),
        crop=T.RandomCrop(8),
        last=T.ToTensor(),
    ),
}


def caught_for_a_few(self, index):
    image = self.aug(image=read(index))["image"]
    if index % 8 == 5:
        try:
            image = cv2.blur(image, (3, 3))
        except:  # noqa: E722
            image = image * 0
    return image


def into_its_own_array(self, index):
    views = torch.zeros(2, 3, 16, 16)
    for position in range(2):
        views[position] = self.transform(photo(index))
    return views


def halved_into_an_array(self, index):
    np.multiply(self.aug(image=read(index))["image"], 0.5, out=(half := np.zeros((16, 16, 3))))
    return half


def clipped_into_an_array(self, index):
    image = self.aug(image=read(index))["image"]
    if index != 5:
        return image
    np.clip(image, 1, 99, clipped := np.zeros((16, 16, 3), np.uint8))
    return clipped


def same_draws_twice(self, index):
    state = torch.get_rng_state()
    first = self.transform(photo(index))
    torch.set_rng_state(state)
    return first, self.transform(photo(index + 1))


def sets_the_chance(self, index):
    self.transform.transforms[0].p = float(index == 3)
    return pair(self, index)


def tells_a_step(self, index):
    self.notes["index"] = index
    return pair(self, index)


def telling():
    notes = {}
    return Own(tells_a_step, notes=notes, transform=v1(last=[lambda x: x + notes["index"]]))


class Box:
    def __init__(self, image):
        self.image = image


def exact_type_for_one(self, index):
    image, _ = pair(self, index)
    return -image if index == 5 and type(image) is torch.Tensor else image


def negated_if_a_tensor(image):
    match image:
        case torch.Tensor():
            return -image
    return image


def type_in_a_loop(self, index):
    value = photo(index)
    for turn in range(2):
        if index == 5 and value.__class__ is torch.Tensor:
            return -value
        if turn == 0:
            value = self.transform(value)
    return value


def suppresses_for_one(self, index):
    image = torch.from_numpy(read(index)).permute(2, 0, 1)
    with contextlib.suppress(ValueError):
        image = self.crop(image[:, :4] if index == 5 else image)
    return image


AS_WRITTEN = {
    "type() for one": lambda: Own(exact_type_for_one, transform=v1()),
    "a match in a helper": lambda: Own(
        lambda s, i: negated_if_a_tensor(pair(s, i)[0]) if i == 5 else pair(s, i)[0], transform=v1()
    ),
    "__class__ in a loop": lambda: Own(type_in_a_loop, transform=v1()),
    "an error that is suppressed": lambda: Own(suppresses_for_one, crop=T.RandomCrop(8)),
    "a draw before": lambda: Own(lambda s, i: pair(s, random.randrange(16)), transform=v1()),
    "a draw after": lambda: Own(lambda s, i: pair(s, i)[0] + torch.randn(1), transform=v1()),
    "a draw for a few": lambda: Own(
        lambda s, i: (pair(s, i)[0], np.random.rand() if i == 5 else 0.0), transform=v1()
    ),
    "a look at values": lambda: Own(lambda s, i: float(pair(s, i)[0].mean()), transform=v1()),
    "a look at the shape": lambda: Own(
        lambda s, i: F.center_crop(pair(s, i)[0], 5), transform=v1()
    ),
    "an error that is caught": lambda: Own(caught_for_a_few, aug=album()),
    "NumPy writing into its array": lambda: Own(halved_into_an_array, aug=album()),
    "its array as a positional out=": lambda: Own(clipped_into_an_array, aug=album()),
    "a transform made for each sample": lambda: Own(
        lambda s, i: T.Compose([T.RandomCrop(8)])(pair(s, i)[0]), transform=v1()
    ),
    "its own array": lambda: Own(into_its_own_array, transform=v1()),
    "its own object": lambda: Own(lambda s, i: [Box(pair(s, i)[0])], transform=v1()),
    "the same draws twice": lambda: Own(same_draws_twice, transform=v1()),
    "a chance for each sample": lambda: Own(sets_the_chance, transform=v1(T.RandomInvert(0))),
    "a step that is told the index": telling,
    "members called one by one": lambda: Own(
        lambda s, i: s.aug.transforms[1](image=read(i))["image"], aug=album()
    ),
}
