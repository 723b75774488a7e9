import io
import random
import warnings

import numpy as np
import pydicom
import pytest

import streamkit as sk
from streamkit.ui.cli.commands import main
from tests.data import write_folder, write_zip

STORED = np.array([[-2000, 0, 100], [200, 300, 1000]], np.int16)
SAGITTAL = [0, 1, 0, 0, 0, -1]


def dicom(values=STORED, shown_as="MONOCHROME2", **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.SeriesInstanceUID = pydicom.uid.CTImageStorage, "1.2"
    dataset.set_pixel_data(values, shown_as, 16)
    dataset.update(tags)
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def tags(**values):
    dataset = pydicom.Dataset()
    dataset.update(values)
    return [dataset]


def slice_at(x, **more):
    place = {
        "ImagePositionPatient": [x, 5, 7],
        "ImageOrientationPatient": SAGITTAL,
        "PixelSpacing": [2, 3],
    }
    return dicom(
        np.full((2, 3), x, np.int16), **{**place, "RescaleSlope": 2, "RescaleIntercept": 1, **more}
    )


def volume_of(folder, files):
    write_folder(folder, {f"scan/IM{at}": data for at, data in enumerate(files)})
    return sk.StreamDataset(folder, {"ct": sk.Field("{key}/*", decode="dicom")})[0]


WINDOW = {
    "RescaleSlope": 2,
    "RescaleIntercept": -200,
    "WindowCenter": [200.5, 9],
    "WindowWidth": [401, 9],
}
SHOWN = {
    "exact": (
        dicom(WindowCenter=100, WindowWidth=400, VOILUTFunction="LINEAR_EXACT"),
        [0, 0.25, 0.5, 0.75, 1, 1],
    ),
    "threshold": (dicom(WindowCenter=100, WindowWidth=1), [0, 0, 1, 1, 1, 1]),
    "window": (dicom(**WINDOW), [0, 0, 0, 0.5, 1, 1]),
    "inverted last": (
        dicom(shown_as="MONOCHROME1", **{**WINDOW, "WindowCenter": 300.5}),
        [1, 1, 1, 0.75, 0.25, 0],
    ),
    "sigmoid": (
        dicom(WindowCenter=100, WindowWidth=400, VOILUTFunction="SIGMOID"),
        1 / (1 + np.exp(1 - STORED.ravel() / 100)),
    ),
    "functional groups": (
        dicom(
            SharedFunctionalGroupsSequence=tags(
                FrameVOILUTSequence=tags(WindowCenter=200.5, WindowWidth=401)
            ),
            PerFrameFunctionalGroupsSequence=tags(
                PixelValueTransformationSequence=tags(RescaleSlope=2, RescaleIntercept=-200)
            ),
        ),
        [0, 0, 0, 0.5, 1, 1],
    ),
}


@pytest.mark.parametrize("name", SHOWN)
def test_a_slice_is_rescaled_windowed_and_inverted(tmp_path, name):
    data, expected = SHOWN[name]
    path = write_zip(tmp_path / "a.zip", {"sick/a.dcm": data, "well/b.DCM": data})
    deep, plain = (sk.ImageDataset(path, keep_depth=depth)[1] for depth in (True, False))
    assert np.allclose(deep[0].reshape(3, 6), expected, atol=1e-6) and plain[1] == 1
    assert np.allclose(plain[0].reshape(3, 6), np.multiply(expected, 255), atol=0.501)


def read(folder, data, decode, **options):
    write_folder(folder, {"a.dcm": data})
    return sk.StreamDataset(folder, {"x": sk.Field("{key}.dcm", decode, **options)})[0]["x"]


@pytest.mark.parametrize("bits, entry", [(8, "u1"), (8, "<u2"), (12, "<u2"), (16, "<u2")])
def test_a_modality_table_holds_its_ends(tmp_path, bits, entry):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "SS", [4, -2, bits])
    table.add_new("LUTData", "OW", np.array([10, 20, 30, 40], entry).tobytes())
    data = dicom(np.array([[-5, -2, -1], [0, 1, 32767]], np.int16), ModalityLUTSequence=[table])
    assert read(tmp_path, data, "dicom").tolist() == [[10, 10, 20], [30, 40, 40]]


def test_a_palette_gives_colours(tmp_path):
    colours, tables = np.array([[0, 51, 255], [255, 102, 0]]), {}
    for name, levels in zip(("Red", "Green", "Blue"), colours.T * 257, strict=True):
        tables[f"{name}PaletteColorLookupTableDescriptor"] = [2, 0, 16]
        tables[f"{name}PaletteColorLookupTableData"] = levels.astype("<u2").tobytes()
    data = dicom(np.array([[0, 1]], np.uint16), "PALETTE COLOR", **tables)
    assert read(tmp_path, data, "image")[:, 0].T.tolist() == colours.tolist()


def test_floats_without_a_window_are_kept_as_the_error_says(tmp_path):
    values = STORED / np.float32(3)
    dataset = pydicom.dcmread(io.BytesIO(dicom()))
    del dataset.PixelData, dataset.BitsStored, dataset.HighBit, dataset.PixelRepresentation
    dataset.BitsAllocated, dataset.FloatPixelData = 32, values.tobytes()
    dataset.save_as(file := io.BytesIO())
    with pytest.raises(sk.SampleError, match="keep_depth=True"):
        read(tmp_path, file.getvalue(), "image")
    assert np.array_equal(read(tmp_path, file.getvalue(), "image", keep_depth=True)[0], values)


def test_a_volume_is_ordered_by_position_and_has_its_affine(tmp_path, capsys):
    sample = volume_of(tmp_path, [slice_at(x) for x in (10, 14, 6, 18)])
    assert sample["ct"].dtype == np.float32 and sample["ct"][:, 0, 0].tolist() == [37, 29, 21, 13]
    # The second slice, second row and third column, in axes that point right, forward and up.
    assert (sample["ct_affine"] @ [1, 1, 2, 1]).tolist() == [-14, -11, 5, 1]
    main(["inspect", str(tmp_path)])
    assert eval(capsys.readouterr().out.splitlines()[-1].strip())[0]["volume"].shape == (4, 2, 3)
    lone = sk.StreamDataset(tmp_path, {"x": sk.Field("scan/{key}", decode="dicom")})[0]
    assert lone["x"].tolist() == [[21] * 3] * 2
    assert (lone["x_affine"] @ [1, 2, 0, 1]).tolist() == [-10, -11, 5, 1]


@pytest.mark.parametrize(
    "odd, fault",
    [
        (slice_at(2, SeriesInstanceUID="1.3"), "mixes 2 series"),
        (slice_at(2, ImageOrientationPatient=[1, 0, 0, 0, 1, 0]), "different orientations"),
        (slice_at(1), "two slices lie at one position"),
        (slice_at(2)[:-5], "IM2 cannot be decoded"),
        (b"a note", "IM2.*not DICOM"),
    ],
)
def test_what_is_no_volume(tmp_path, odd, fault):
    with pytest.raises(sk.SampleError, match=f"scan.*{fault}"):
        volume_of(tmp_path, [slice_at(0), slice_at(1), odd])


def test_missing_or_cut_slices_are_refused(tmp_path):
    with pytest.raises(sk.SampleError, match="scan has missing or uneven slices.*2 to 4 mm"):
        volume_of(tmp_path / "missing", [slice_at(x) for x in (0, 2, 6, 8)])
    for length in range(132, len(slice_at(0)) - 1, 23):
        with pytest.raises(sk.SampleError, match="IM0"):
            volume_of(tmp_path / str(length), [slice_at(0)[:length], slice_at(1), slice_at(2)])


@pytest.mark.parametrize(
    "stated, gap, scale",
    [
        ({"SliceThickness": 4, "SpacingBetweenSlices": 1.5}, 1.5, 1),
        ({"GridFrameOffsetVector": [10, 12, 14], "DoseGridScaling": 0.5}, 2, 0.5),
    ],
)
def test_frames_have_their_true_spacing_and_scale(tmp_path, stated, gap, scale):
    frames = np.arange(18, dtype=np.uint16).reshape(3, 2, 3)
    folder = write_folder(tmp_path, {"a.dcm": dicom(frames, **stated)})
    sample = sk.StreamDataset(folder, {"x": "{key}.dcm"})[0]
    assert sample["x_affine"][2, 0] == gap
    assert np.array_equal(sample["x"], frames * scale)


def test_a_slice_without_a_window_is_not_stretched_by_its_own_range(tmp_path):
    ramp = np.array([[0, 500, 1000]], np.uint16)
    files = {"dim.dcm": dicom(ramp), "low.dcm": dicom(ramp + 9000), "up.dcm": dicom(ramp + 60000)}
    data = sk.ImageDataset(write_folder(tmp_path, files))
    assert [data[at][0][0, 0].tolist() for at in (1, 2)] == [[35, 37, 39], [233, 235, 237]]
    with pytest.raises(sk.SampleError, match="no window.*keep_depth"):
        data[0]


def test_fuzzed_files_decode_or_are_named(tmp_path):
    rng, sound, files = random.Random(0), slice_at(3, **WINDOW), {}
    for number in range(200):
        files[f"{number}.dcm"] = data = bytearray(sound)
        data[rng.randrange(128, len(data))] = rng.randrange(256)
    path = write_zip(tmp_path / "a.zip", files)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for data in (sk.ImageDataset(path), sk.StreamDataset(path, {"x": "{key}.dcm"})):
            bad = data.check()
            assert 0 < len(bad) < 200 and all(key in fault for key, fault in bad.items())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_real_files(corpus):
    def values(pattern, key):
        data = sk.StreamDataset(corpus / "dicom/pydicom", {"x": sk.Field(pattern, decode="dicom")})
        return data.subset([key])[0]["x"]

    assert values("{key}.dcm", "CT_small").sum(dtype=float) == 14_826_310 - 1024 * 128 * 128
    for syntax in ("", "_implicit", "_bigendian", "_RLE", "_jp2klossless"):
        assert values("{key}.dcm", f"MR_small{syntax}").sum(dtype=float) == 2_125_338
    assert values("{key}.dcm", "SC_rgb_rle_2frame").shape == (2, 100, 100, 3)
    assert values("{key}.dcm", "rtdose").shape == (15, 10, 10)
    plugins = {"MR_small_jpeg_ls_lossless": "pyjpegls", "JPGExtended": "pylibjpeg-libjpeg"}
    for key, plugin in plugins.items():
        with pytest.raises(sk.SourceError, match=f"{key}.*pip install .*{plugin}"):
            values("{key}.dcm", key)
    assert values("dicomdirtests/{key}/*", "98892001/CT5N").sum() == -177_320
    for key, fault in {"98892003/MR1": "3 series", "98892003/MR700": "orientations"}.items():
        with pytest.raises(sk.SampleError, match=fault):
            values("dicomdirtests/{key}/*", key)


@pytest.mark.parametrize("bits", [8, 16])
def test_a_long_lookup_table(tmp_path, bits):
    (table,), entries = tags(), np.arange(4096) * (2**bits - 1) // 4095
    table.add_new("LUTDescriptor", "US", [4096, 0, bits])
    table.add_new("LUTData", "OW", entries.astype("<u2").tobytes())
    data = sk.ImageDataset(write_folder(tmp_path, {"a.dcm": dicom(VOILUTSequence=[table])}))
    assert data[0][0][0].flatten().tolist() == [0, 0, 6, 12, 18 + bits // 16, 62]
