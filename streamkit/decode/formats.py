"""The decoders by name, and which file extension gets which."""

import codecs
import json
import math
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, NamedTuple

import torch

from streamkit.decode import arrays, image, media
from streamkit.decode.image import ImageOptions
from streamkit.decode.opening import blaming, open_image


class Options(NamedTuple):
    """Everything that decides the value a file decodes to."""

    image: ImageOptions = ImageOptions()
    mapping: Mapping[Any, int] | None = None
    mono: bool = False
    rate: int | None = None


class File(NamedTuple):
    data: bytes
    name: str
    options: Options


def _image(file: File) -> Any:
    from torchvision import tv_tensors

    options = file.options.image
    if options.keep_depth:
        planes = image.decode_deep(file.data, file.name, options)
    else:
        planes = image.to_planes(image.decode_image(file.data, file.name, options))
    return tv_tensors.Image(torch.from_numpy(planes if planes.flags.writeable else planes.copy()))


def _mask(file: File) -> Any:
    from torchvision import tv_tensors

    indices = image.decode_mask(file.data, file.name, file.options.image, file.options.mapping)
    return tv_tensors.Mask(torch.from_numpy(indices))


def _audio(file: File) -> tuple[Any, int]:
    audio, rate = media.decode_audio(file.data, file.name, file.options.mono, file.options.rate)
    return torch.from_numpy(audio), rate


def _text(file: File) -> str:
    wide = file.data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return file.data.decode("utf-16" if wide else "utf-8-sig")


_DECODERS: dict[str, Callable[[File], Any]] = {
    "image": _image,
    "mask": _mask,
    "npy": lambda file: arrays.decode_npy(file.data),
    "npz": lambda file: arrays.decode_npz(file.data, file.name),
    "json": lambda file: json.loads(file.data),
    "text": _text,
    "cls": lambda file: int(_text(file)),
    "bytes": lambda file: file.data,
    "audio": _audio,
    "nifti": lambda file: media.decode_nifti(file.data, file.name),
}
KINDS = tuple(_DECODERS)
# These decoders give a second value, which goes under the field's name with this ending.
_COMPANIONS = {"audio": "_rate", "nifti": "_affine"}
_LIBRARIES = {"audio": "soundfile", "nifti": "nibabel"}
_BY_EXTENSION = {
    **dict.fromkeys(image.EXTENSIONS, "image"),
    **dict.fromkeys((".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff"), "audio"),
    **{".npy": "npy", ".npz": "npz", ".json": "json", ".txt": "text", ".cls": "cls"},
    **{".nii": "nifti", ".bin": "bytes"},
}


_LENGTHS: dict[str, Callable[[BinaryIO, str], float]] = {
    "audio": lambda file, name: media.audio_seconds(file),
    "npy": lambda file, name: arrays.npy_length(file),
    "npz": lambda file, name: arrays.npz_length(file),
    "nifti": lambda file, name: media.nifti_voxels(file),
    **dict.fromkeys(("image", "mask"), lambda file, name: math.prod(open_image(file, name).size)),
}
MEASURABLE = tuple(_LENGTHS)  # the likeliest to be meant come first


def length(kind: str, file: BinaryIO, name: str) -> float:
    """A file's length, from its header."""
    with blaming(name, kind):
        return _LENGTHS[kind](file, name)


def kind_of(name: str) -> str | None:
    """The decoder that a file's extension stands for."""
    name = name.lower()
    return "nifti" if name.endswith(".nii.gz") else _BY_EXTENSION.get(name[name.rfind(".") :])


def require_codec(kind: str) -> None:
    if kind in _LIBRARIES:
        media.library(_LIBRARIES[kind])


def decode(kind: str, field: str, file: File | None) -> dict[str, Any]:
    """The sample's entries for one field. All are None if there is no file."""
    names = [field, field + _COMPANIONS[kind]] if kind in _COMPANIONS else [field]
    if file is None:
        return dict.fromkeys(names)
    with blaming(file.name, kind):
        value = _DECODERS[kind](file)
    return dict(zip(names, value if kind in _COMPANIONS else [value], strict=True))
