"""A generated copy of CelebA, with the real files' names and layout."""

import numpy as np

from tests.data import encoded, picture, write_zip

ATTRIBUTES = [f"Attribute_{index}" for index in range(40)]


def write_celeba(home, count, images=None):
    """Write the zip and the five annotation files into `home`. `images` are JPEGs to cycle."""
    home.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    names = [f"{index + 1:06}.jpg" for index in range(count)]
    images = images or [
        encoded(picture(seed, (178, 218)), "JPEG") for seed in range(min(count, 64))
    ]
    members = {f"img_align_celeba/{n}": images[i % len(images)] for i, n in enumerate(names)}
    write_zip(home / "img_align_celeba.zip", members)
    points = " ".join(f"{point}_{axis}" for point in "abcde" for axis in "xy")
    tables = {
        "list_attr_celeba": (" ".join(ATTRIBUTES) + " ", rng.choice([-1, 1], (count, 40))),
        "identity_CelebA": ("", rng.integers(1, 10178, (count, 1))),
        "list_bbox_celeba": ("image_id x_1 y_1 width height", rng.integers(0, 4000, (count, 4))),
        "list_landmarks_align_celeba": (points, rng.integers(0, 200, (count, 10))),
        "list_eval_partition": ("", np.digitize(np.arange(count) / count, [0.8, 0.9])[:, None]),
    }
    for stem, (header, values) in tables.items():
        with open(home / f"{stem}.txt", "w", newline="\r\n") as file:
            file.write(f"{count}\n{header}\n" if header else "")
            for name, row in zip(names, values.tolist(), strict=True):
                file.write(f"{name} {' '.join(f'{value:2}' for value in row)}\n")
    return home
