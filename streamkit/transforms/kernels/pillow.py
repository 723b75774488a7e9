"""The Pillow calls that torchvision's commonest steps come down to.

Torchvision's dispatch costs a tenth as much as decoding a small photograph, all under the GIL.
"""

from PIL import Image

FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


def resize(image: Image.Image, size: tuple[int, ...], filter: str) -> Image.Image:
    """`size` is a height and a width, or the short side alone."""
    if len(size) == 2:
        return image.resize((size[1], size[0]), FILTERS[filter])
    width, height = image.size
    short = min(width, height)
    return image.resize(
        (int(size[0] * width / short), int(size[0] * height / short)), FILTERS[filter]
    )


def center_crop(image: Image.Image, height: int, width: int) -> Image.Image | None:
    """None if the image would have to be padded."""
    if width > image.width or height > image.height:
        return None
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))
