"""Benchmark archives, made from real photographs."""

import io
import random
import zipfile
from pathlib import Path

from PIL import Image


def photographs(folder):
    paths = sorted(p for p in Path(folder).rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))
    if not paths:
        raise SystemExit(f"{folder} holds no JPEG photographs.")
    return [Image.open(path).convert("RGB") for path in paths]


def crops(photos, count, size, path, classes=10):
    """Write a zip of `count` random crops, each covering most of a photograph."""
    rng = random.Random(0)
    with zipfile.ZipFile(path, "w") as archive:
        for index in range(count):
            photo = photos[index % len(photos)]
            scale = min(photo.width / size[0], photo.height / size[1]) * rng.uniform(0.7, 1)
            width, height = size[0] * scale, size[1] * scale
            x, y = rng.uniform(0, photo.width - width), rng.uniform(0, photo.height - height)
            crop = photo.resize(size, Image.Resampling.BICUBIC, (x, y, x + width, y + height))
            crop.save(file := io.BytesIO(), "JPEG", quality=90)
            archive.writestr(f"class{index % classes}/{index:06}.jpg", file.getvalue())
    return path
