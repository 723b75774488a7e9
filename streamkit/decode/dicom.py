"""DICOM files from bytes: their values, the picture that a viewer would show, and volumes."""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from streamkit.decode import depth, dicom
from streamkit.decode.opening import blaming, check_pixels
from streamkit.errors import SampleError, SourceError
from streamkit.memory.budget.making import expect
from streamkit.util.optional import require_package

# DICOM's axes point left and back. NIfTI's, and so everybody's affines, point right and forward.
_TO_RAS = np.diag([-1.0, -1, 1, 1])
_SAME_DIRECTION = 1e-3
_SAME_PLACE = 1e-3  # millimetres
_EVEN = 0.1  # of the usual gap

# One of pydicom's datasets, whose attributes are whatever tags the file has.
Dataset: TypeAlias = Any

EXTENSIONS = (".dcm", ".dicom")

_SYNTAXES = "1.2.840.10008.1.2"
# By the ends of their numbers.
_PLUGINS = {
    **dict.fromkeys((".4.50", ".4.51", ".4.57", ".4.70"), "pylibjpeg pylibjpeg-libjpeg"),
    **dict.fromkeys((".4.80", ".4.81"), "pyjpegls"),
    **dict.fromkeys(
        (".4.90", ".4.91", ".4.201", ".4.202", ".4.203"), "pylibjpeg pylibjpeg-openjpeg"
    ),
}
_TWELVE_BITS = f"{_SYNTAXES}.4.51"


def is_dicom(data: bytes, name: str) -> bool:
    """Whether a file is DICOM. One that is a TIFF too, or lacks the mark, goes by its name."""
    is_named = name.lower().endswith(EXTENSIONS)
    if data[128:132] == b"DICM":
        return is_named or data[:2] not in (b"II", b"MM")
    return is_named and data[:2] in (b"\2\0", b"\x08\0")


def parsed(data: bytes) -> Dataset:
    dataset = require_package("pydicom").dcmread(io.BytesIO(data), force=True)
    if not ("SOPClassUID" in dataset or dataset.file_meta or has_pixels(dataset)):
        raise ValueError(f"it is not DICOM; it starts {data[:16]!r}" if data else "it is empty")
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit, is_little = dataset.original_encoding
        dataset.file_meta.TransferSyntaxUID = _SYNTAXES + (
            "" if is_implicit else ".1" if is_little else ".2"
        )
    return dataset


def has_pixels(dataset: Dataset) -> bool:
    return any(name in dataset for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData"))


def frame_count(dataset: Dataset) -> int:
    return int(dataset.get("NumberOfFrames") or 1)


def described_in(dataset: Dataset, frame: int, group: str) -> Dataset:
    """Where a frame's tags of one kind are: in a functional group, or else at the top."""
    own = dataset.get("PerFrameFunctionalGroupsSequence") or ()
    for item in [*own[frame : frame + 1], *(dataset.get("SharedFunctionalGroupsSequence") or ())]:
        if item.get(group):
            return item.get(group)[0]
    return dataset


def rescaled_frames(dataset: Dataset, name: str) -> np.ndarray:
    """Float32, frames first. Colour is RGB, in its stored type and with its channels last."""
    stored, pixels = _stored_frames(dataset, name), require_package("pydicom.pixels")
    if dataset.get("PhotometricInterpretation") == "PALETTE COLOR":
        return np.asarray(pixels.apply_color_lut(stored, dataset))[..., :3]
    if stored.ndim == 4:
        return stored.astype(stored.dtype.newbyteorder("="))
    rescaled = np.empty(stored.shape, np.float32)
    for frame, values in enumerate(stored):
        rescaled[frame] = _rescaled(values, dataset, frame)
    return rescaled


def as_shown(data: bytes, name: str, keep_depth: bool) -> np.ndarray:
    """One slice from 0 to 1: rescaled, then windowed, and last inverted if it is MONOCHROME1."""
    dataset = parsed(data)
    if (count := frame_count(dataset)) > 1:
        raise ValueError(f'it has {count} frames; read it with sk.Field(..., decode="dicom")')
    (values,) = rescaled_frames(dataset, name)
    if values.ndim == 3:
        is_palette = dataset.PhotometricInterpretation == "PALETTE COLOR"
        bits = dataset.RedPaletteColorLookupTableDescriptor[2] if is_palette else dataset.BitsStored
        return values.astype(np.float32) / np.float32(2**bits - 1)
    if (windowed := _windowed(values, dataset)) is not None:
        shown = np.clip(np.nan_to_num(windowed), 0, 1).astype(np.float32)
    elif "PixelData" in dataset:
        shown = _over_stored_range(dataset, name, keep_depth).astype(np.float32)
    elif keep_depth:  # floats have no range of their own, so they are as in a TIFF
        return np.asarray(values)
    else:
        shown = depth.eight_bits(values, name) / np.float32(255)
    return 1 - shown if dataset.get("PhotometricInterpretation") == "MONOCHROME1" else shown


def _stored_frames(dataset: Dataset, name: str) -> np.ndarray:
    if not has_pixels(dataset):
        raise ValueError("it holds no pixels")
    count = frame_count(dataset)
    check_pixels((dataset.Columns, dataset.Rows * count), name)
    expect(16 * dataset.Columns * dataset.Rows * count, name)
    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        stored: np.ndarray = dataset.pixel_array
    except (RuntimeError, NotImplementedError):
        if (remedy := _remedy_for(syntax)) is None:
            raise
        raise SourceError(f"{name} is compressed as {syntax.name}. {remedy}.") from None
    return stored.reshape(count, *stored.shape[count > 1 :])


def _remedy_for(syntax: Dataset) -> str | None:
    """What to install for a transfer syntax. None if it has a decoder, so the file is to blame."""
    try:
        usable = set(require_package("pydicom.pixels").get_decoder(syntax).available_plugins)
    except NotImplementedError:
        return "No plugin decodes that. Convert it" if syntax.is_transfer_syntax else None
    plugin = _PLUGINS.get(syntax.removeprefix(_SYNTAXES))
    if plugin and not (usable - {"pillow"} if syntax == _TWELVE_BITS else usable):
        return f"That needs a plugin. Run: pip install {plugin}"
    return None


def _rescaled(values: np.ndarray, dataset: Dataset, frame: int) -> np.ndarray:
    tags = described_in(dataset, frame, "PixelValueTransformationSequence")
    if tables := tags.get("ModalityLUTSequence"):
        return _looked_up(values, tables[0], dataset)
    slope = _first(tags, "RescaleSlope", _first(dataset, "DoseGridScaling", 1))
    return values * slope + _first(tags, "RescaleIntercept", 0)


def _looked_up(values: np.ndarray, table: Dataset, dataset: Dataset) -> np.ndarray:
    """Values through one of a dataset's tables. Pydicom's own functions let positions overflow."""
    count, first, _ = table.LUTDescriptor
    entries = table.LUTData
    if isinstance(entries, bytes):
        width = 1 if len(entries) < 2 * (count or 1 << 16) else 2
        order = "<" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">"
        entries = np.frombuffer(entries, f"{order}u{width}")
    positions = np.rint(values).astype(np.int64) - first
    return np.asarray(np.take(entries, positions, mode="clip"))


def _windowed(values: np.ndarray, dataset: Dataset) -> np.ndarray | None:
    """Values through the file's table or its first window. None if it has neither."""
    tags = described_in(dataset, 0, "FrameVOILUTSequence")
    if (tables := dataset.get("VOILUTSequence")) and tables[0].get("LUTData") is not None:
        return _looked_up(values, tables[0], dataset) / float(2 ** tables[0].LUTDescriptor[2] - 1)
    centre, width = _first(tags, "WindowCenter", np.nan), _first(tags, "WindowWidth", 0)
    if width <= 0 or np.isnan(centre):
        return None
    function = tags.get("VOILUTFunction")
    if function == "SIGMOID":
        return (1 + np.tanh(2 * (values - centre) / width)) / 2
    if function == "LINEAR_EXACT":
        return (values - centre) / width + 0.5
    if width <= 1:
        return (values > centre - 0.5).astype(np.float32)
    return (values - (centre - 0.5)) / (width - 1) + 0.5


def _over_stored_range(dataset: Dataset, name: str, keep_depth: bool) -> np.ndarray:
    """From 0 to 1 over all that its bits can hold, so that two slices can be compared."""
    stored = dataset.pixel_array
    stored = np.where(stored == _first(dataset, "PixelPaddingValue", np.nan), 0, stored)
    levels = 1 << dataset.BitsStored
    if not keep_depth:
        depth.require_visible(stored, levels, f"{name}, which states no window,")
    return np.asarray((stored + float(levels // 2 * dataset.PixelRepresentation)) / (levels - 1))


def _first(tags: Dataset, name: str, default: float) -> float:
    value = tags.get(name)
    if value is None or value == "" or isinstance(value, bytes):
        return default
    return float(np.ravel(value)[0])


class _Slice(NamedTuple):
    """One slice and its place. `directions` has that of a row and that of a column."""

    values: np.ndarray
    series: str
    position: np.ndarray | None
    directions: np.ndarray | None
    spacing: np.ndarray  # between rows, between columns, and between slices
    name: str


def decode_file(data: bytes, name: str) -> tuple[np.ndarray, np.ndarray]:
    """A slice and its affine. A file of several frames is a volume, in order if it says how."""
    slices = _slices_in(dicom.parsed(data), name)
    if len(slices) == 1:
        return slices[0].values, _affine(slices)[:, [1, 2, 0, 3]]
    if _are_placed(slices) and len({str(one.position) for one in slices}) == len(slices):
        return _volume(slices, name)
    return np.stack([one.values for one in slices]), _affine(slices[:1])


def decode_series(files: Sequence[tuple[bytes, str]]) -> tuple[np.ndarray, np.ndarray]:
    """A volume of slices, rows and columns, by rising position along the normal, and its affine."""
    slices, folder = [], files[0][1].rpartition("/")[0]
    expect(5 * sum(len(data) for data, _ in files), folder)
    for data, name in files:
        with blaming(name, "DICOM"):
            if dicom.has_pixels(dataset := dicom.parsed(data)):  # a DICOMDIR or a report has none
                slices += _slices_in(dataset, name)
            elif not _is_no_image(dataset):
                raise ValueError("it ends before its pixels")
    if not slices:
        raise _no_volume(folder, "none of its files holds pixels")
    if len(series := {one.series for one in slices}) > 1:
        raise _no_volume(folder, f"it mixes {len(series)} series")
    if len(slices) > 1 and not _are_placed(slices):
        raise _no_volume(folder, "its slices do not all state their position and orientation")
    return _volume(slices, folder)


def _slices_in(dataset: Dataset, name: str) -> list[_Slice]:
    slices = []
    for frame, values in enumerate(dicom.rescaled_frames(dataset, name)):
        position, orientation, measures = (
            dicom.described_in(dataset, frame, f"{group}Sequence")
            for group in ("PlanePosition", "PlaneOrientation", "PixelMeasures")
        )
        gap = measures.get("SpacingBetweenSlices") or dataset.get("SpacingBetweenSlices")
        spacing = [
            *(measures.get("PixelSpacing") or (1, 1)),
            gap or measures.get("SliceThickness") or 1,
        ]
        slices.append(
            _Slice(
                values,
                str(dataset.get("SeriesInstanceUID")),
                _numbers(position.get("ImagePositionPatient"), (3,)),
                _numbers(orientation.get("ImageOrientationPatient"), (2, 3)),
                np.array(spacing, float),
                name,
            )
        )
    offsets = np.ravel(dataset.get("GridFrameOffsetVector") or []).astype(float)
    if len(offsets) == len(slices) > 1:  # which count from the first frame, or from the origin
        return [
            _moved(one, offset) for one, offset in zip(slices, offsets - offsets[0], strict=True)
        ]
    return slices


def _moved(one: _Slice, millimetres: float) -> _Slice:
    """A slice that lies this much further along its normal."""
    directions = np.eye(3)[:2] if one.directions is None else one.directions
    position = np.zeros(3) if one.position is None else one.position
    position = position + millimetres * np.cross(*directions)
    return one._replace(position=position, directions=directions)


def _is_no_image(dataset: Dataset) -> bool:
    """Whether a file says that it is a directory, a report or the like, and not a cut slice."""
    kind = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID")
    is_named = kind is not None and kind.name != str(kind) and kind.type == "SOP Class"
    return is_named and "Image Storage" not in kind.name and "Rows" not in dataset


def _numbers(tag: Sequence[float] | None, shape: tuple[int, ...]) -> np.ndarray | None:
    return np.array(tag, float).reshape(shape) if tag else None


def _are_placed(slices: list[_Slice]) -> bool:
    return all(one.position is not None and one.directions is not None for one in slices)


def _volume(slices: list[_Slice], where: str) -> tuple[np.ndarray, np.ndarray]:
    if len(slices) > 1:
        directions = np.array([one.directions for one in slices])
        if np.abs(directions - directions[0]).max() > _SAME_DIRECTION:
            raise _no_volume(where, "it mixes slices of different orientations")
        if len({one.values.shape for one in slices}) > 1:
            raise _no_volume(where, "its slices differ in size")
        heights = np.array([one.position for one in slices]) @ np.cross(*directions[0])
        slices = [slices[at] for at in heights.argsort()]
        _check_gaps(np.diff(np.sort(heights)), slices, where)
    return np.stack([one.values for one in slices]), _affine(slices)


def _check_gaps(gaps: np.ndarray, slices: list[_Slice], where: str) -> None:
    if gaps.min() < _SAME_PLACE:
        twins = " and ".join(one.name for one in slices[gaps.argmin() :][:2])
        raise _no_volume(where, f"two slices lie at one position: {twins}")
    if gaps.max() > (1 + _EVEN) * gaps.min():
        raise SampleError(
            f"{where} has missing or uneven slices: they are from {gaps.min():.4g} to "
            f"{gaps.max():.4g} mm apart, so no one affine places them. Add those that are missing, "
            'read the slices one by one with no * in the pattern, or pass on_error="skip".'
        )


def _affine(slices: list[_Slice]) -> np.ndarray:
    """From slice, row and column to millimetres, in NIfTI's axes."""
    first, affine = slices[0], np.eye(4)
    along_row, along_column = np.eye(3)[:2] if first.directions is None else first.directions
    affine[:3, 0] = np.cross(along_row, along_column) * first.spacing[2]
    if len(slices) > 1:
        steps = np.diff(np.array([one.position for one in slices]), axis=0)
        affine[:3, 0] = steps[np.linalg.norm(steps, axis=1).argsort()[(len(steps) - 1) // 2]]
    affine[:3, 1] = along_column * first.spacing[0]
    affine[:3, 2] = along_row * first.spacing[1]
    affine[:3, 3] = 0 if first.position is None else first.position
    return np.asarray(_TO_RAS @ affine)


def _no_volume(where: str, why: str) -> SampleError:
    return SampleError(
        f"{where} is not one volume, because {why}. Put each series in a folder of its own, or "
        "read the slices one by one, with no * in the pattern."
    )
