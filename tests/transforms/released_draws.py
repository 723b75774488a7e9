"""Where torchvision's random steps put a grid, for one seed. released_draws.json never changes."""

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

import streamkit as sk
from tests.data import encoded, write_zip

# Each pixel says where it was.
GRID = Image.fromarray(np.dstack([*np.indices((24, 32), np.uint8), np.full((24, 32), 9, np.uint8)]))


def pipelines(m):
    flips = [m.RandomHorizontalFlip(), m.RandomVerticalFlip()]
    nearest = m.InterpolationMode.NEAREST
    return {
        "flips": [*flips, m.PILToTensor()],
        "lone crop": [m.RandomCrop(8), *flips, m.PILToTensor()],
        "resized crop": [m.RandomResizedCrop(32), m.PILToTensor()],
        "flip first": [*flips, m.RandomCrop(8, padding=1), m.PILToTensor()],
        "affine": [m.RandomAffine(30, (0.2, 0.2), interpolation=nearest), *flips, m.PILToTensor()],
        "choice": [m.RandomChoice([m.RandomCrop(8), m.CenterCrop(8)]), m.PILToTensor()],
        "erasing": [*flips, m.PILToTensor(), m.RandomErasing(0.9, (0.3, 0.6)), flips[0]],
        "function": [m.RandomCrop(8), lambda image: image, *flips, m.PILToTensor()],
        "halves": [*flips, m.PILToTensor(), m.ConvertImageDtype(torch.float16)],
    }


def places(data, field, **options):
    (batch,) = sk.Loader(data, 6, True, seed=11, num_workers=0, **options)
    images = batch if field is None else batch[field]
    images = (images * 255).round() if images.is_floating_point() else images
    return images[:, :2, 5, 6].int().flatten().tolist()


def record(folder):
    path = write_zip(folder / "a.zip", {f"{i}.png": encoded(GRID) for i in range(6)})
    stack = torch.utils.data.default_collate
    found = {}
    for version, module in (("v1", v1), ("v2", v2)):
        for name, steps in pipelines(module).items():
            transform = module.Compose(steps)
            own = torch.utils.data.ConcatDataset([sk.ImageDataset(path, transform)])
            cases = {
                "images": places(sk.ImageDataset(path, transform), 0),
                "collated": places(sk.ImageDataset(path, transform), 0, collate_fn=stack),
                "cached": places(sk.CachedDataset([GRID] * 6, transform), None),
                "own": places(own, 0),
            }
            if module is v2:
                stream = sk.StreamDataset(path, {"x": "{key}.png"}, transform=transform)
                cases["stream"] = places(stream, "x")
                cases["pairs"] = places(sk.CachedDataset([(GRID, 0)] * 6, transform), 0)
            found |= {
                f"{version} {name}, {case}": " ".join(map(str, at)) for case, at in cases.items()
            }
    return found
