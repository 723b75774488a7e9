import io
import sys

import numpy as np
import pytest
from PIL import Image, ImageOps

import streamkit as sk
from streamkit.decode.image import ImageOptions, decode_deep, decode_image
from tests.data import encoded

tifffile = pytest.importorskip("tifffile")


def written(bands, dtype, planar, **options):
    """Random values with the bands first, and a file of them."""
    values = np.random.default_rng(bands).integers(0, np.iinfo(dtype).max, (bands, 5, 7), dtype)
    stored = values if planar else values.transpose(1, 2, 0)
    layout = "separate" if planar else "contig"
    tifffile.imwrite(file := io.BytesIO(), stored, planarconfig=layout, **options)
    return values, file.getvalue()


def eight_bits(data):
    return np.asarray(decode_image(data, "a.tif", ImageOptions())).transpose(2, 0, 1)


def deep(data, dtype=np.uint16, **options):
    return np.rint(decode_deep(data, "a.tif", ImageOptions(**options)) * np.iinfo(dtype).max)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("extra", [(), ("unspecified",), ("unassalpha",), ("unspecified",) * 2])
def test_colour_however_it_is_laid_out(extra, dtype, planar, compression):
    options = {"photometric": "rgb", "extrasamples": extra, "compression": compression}
    values, data = written(3 + len(extra), dtype, planar, **options)
    assert np.array_equal(eight_bits(data), values[:3] >> 8 * (values.itemsize - 1))
    assert np.array_equal(deep(data, dtype), values[:3])


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("bands", [4, 13])
def test_many_bands_come_whole_or_not_at_all(bands, planar, compression):
    values, data = written(
        bands, np.uint16, planar, photometric="minisblack", compression=compression
    )
    assert np.array_equal(deep(data), values)
    with pytest.raises(sk.SampleError, match=f"a.tif has {bands} bands.*keep_depth=True"):
        eight_bits(data)


def test_grey_with_alpha():
    values, data = written(2, np.uint16, False, photometric="minisblack", extrasamples=[2])
    assert np.array_equal(deep(data), values[[0, 0, 0]])
    assert np.array_equal(eight_bits(data), np.rint(values[[0, 0, 0]] / 257))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_it_is_turned_as_pillow_turns_others(orientation):
    values, data = written(
        3, np.uint16, True, photometric="rgb", extratags=[(274, "H", 1, orientation)]
    )
    (exif := Image.Exif())[274] = orientation
    plain = encoded(Image.fromarray((values >> 8).astype(np.uint8).transpose(1, 2, 0)), exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(plain))))
    assert np.array_equal(eight_bits(data), expected.transpose(2, 0, 1))
    assert np.array_equal(deep(data, exif=False), values)


def test_without_tifffile_the_error_says_what_to_install(monkeypatch):
    _, data = written(3, np.uint16, True, photometric="rgb")
    monkeypatch.setitem(sys.modules, "tifffile", None)
    with pytest.raises(sk.SourceError, match="pip install tifffile"):
        eight_bits(data)


@pytest.mark.parametrize("order", "<>")
def test_sixteen_bits_whose_zero_is_white(tmp_path, order):
    values = np.array([[0, 257], [25700, 65535]], np.uint16)
    tifffile.imwrite(path := tmp_path / "a.tif", values, photometric="miniswhite", byteorder=order)
    assert eight_bits(path.read_bytes())[0].tolist() == [[255, 254], [155, 0]]
    assert np.array_equal(deep(path.read_bytes())[0], 65535 - values)
    masks = sk.StreamDataset(tmp_path, {"mask": sk.Field("{key}.tif", decode="mask")})
    assert masks[0]["mask"].tolist() == values.tolist()


@pytest.mark.parametrize("photometric", ["miniswhite", "minisblack"])
@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_a_narrow_mask_has_its_stored_numbers(tmp_path, bits, compression, photometric):
    values = (np.arange(16) % (1 << bits)).astype(np.uint8).reshape(2, 8)
    packed = np.packbits(np.unpackbits(values[..., None], axis=2)[..., -bits:]).reshape(2, bits)
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, packed, photometric=photometric, compression=compression)
    with tifffile.TiffFile(path, mode="r+b") as file:  # it packs bits only with imagecodecs
        file.pages[0].tags["ImageWidth"].overwrite(8)
        file.pages[0].tags["BitsPerSample"].overwrite(bits)
    masks = sk.StreamDataset(tmp_path, {"mask": sk.Field("{key}.tif", decode="mask")})
    assert masks[0]["mask"].tolist() == values.tolist()
    assert eight_bits(path.read_bytes())[0, 0, 0] == (255 if photometric == "miniswhite" else 0)
