"""Small generated inputs."""

import io
import shutil
import zipfile

import numpy as np
import pytest
from PIL import Image


def picture(seed, size=(40, 30)):
    """Smooth colours that differ with the seed."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def write_zip(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def write_folder(root, members):
    for name, data in members.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def images(names, size=(40, 30)):
    return {name: encoded(picture(seed, size)) for seed, name in enumerate(names)}


def class_images(count=30, classes=3, size=(40, 30)):
    return images([f"c{i % classes}/{i:04}.png" for i in range(count)], size)


def archive_of(folder, kind, into):
    """`folder` itself, or an archive in which it is the wrapper folder."""
    if kind == "folder":
        return folder
    return shutil.make_archive(str(into / folder.name), kind, folder.parent, folder.name)


def sound(frames, rate, format="WAV", **options):
    pytest.importorskip("soundfile").write(
        file := io.BytesIO(), frames, rate, format=format, **options
    )
    return file.getvalue()


def nifti(voxels, affine):
    return pytest.importorskip("nibabel").Nifti1Image(voxels, affine).to_bytes()


def cache_of(dataset):
    return dataset.__streamkit_pipeline__().stage.cache


class Made:
    """A dataset of someone's own, whose sample `i` is ``make(i)``. Keywords become attributes."""

    def __init__(self, count, make, **attributes):
        vars(self).update(attributes, count=count, make=make)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)
