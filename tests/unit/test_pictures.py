"""Each picture gives its stored samples, upright; or a refusal that names the cause."""

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import convsmith as cs
from convsmith.cli.pictures import read_picture

SAMPLES = np.random.default_rng(0).integers(256, size=(5, 7, 3))


def pixels_of(path):
    return read_picture(path).pixels.squeeze()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_tiff_is_turned_upright(tmp_path, orientation, compression):
    grey = SAMPLES[..., 0].astype(np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", grey, compression=compression, extratags=[(274, "H", 1, orientation)])
    (image := Image.fromarray(grey)).getexif()[274] = orientation
    np.testing.assert_array_equal(pixels_of(tmp_path / "a.tif"), ImageOps.exif_transpose(image))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "uint32", "float32", "float64"])
@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_tiffs_samples_in_any_type_and_byte_order(tmp_path, dtype, byteorder, compression):
    colour, path = SAMPLES.astype(dtype), tmp_path / "a.tif"
    for stored, wanted, tags in (
        (colour[..., 0], colour[..., 0], {}),
        (colour, colour, {"photometric": "rgb"}),
        (colour.transpose(2, 0, 1), colour, {"photometric": "rgb", "planarconfig": "separate"}),
    ):
        tifffile.imwrite(path, stored, byteorder=byteorder, compression=compression, **tags)
        np.testing.assert_array_equal(pixels_of(path), wanted, strict=True)


@pytest.mark.parametrize(("mode", "seen"), [("1", "L"), ("P", "RGB"), ("CMYK", "RGB")])
def test_a_tiffs_codes_become_colours(tmp_path, mode, seen):
    (image := Image.fromarray(SAMPLES.astype(np.uint8)).convert(mode)).save(tmp_path / "a.tif")
    np.testing.assert_array_equal(pixels_of(tmp_path / "a.tif"), image.convert(seen))


def test_white_is_zero(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", grey := SAMPLES[..., 0].astype(np.uint8), photometric="miniswhite")
    np.testing.assert_array_equal(pixels_of(path), 255 - grey)
    tifffile.imwrite(path, grey.astype(np.uint16), photometric="miniswhite")
    with pytest.raises(cs.Unsupported, match="white-is-zero TIFF of 16 bits"):
        read_picture(path)


@pytest.mark.parametrize("suffix", ["png", "pgm"])
def test_16_bit_grey(tmp_path, suffix):
    grey = (SAMPLES[..., 0] * 251).astype(np.uint16)
    Image.fromarray(grey.astype(np.int32) if suffix == "pgm" else grey).save(tmp_path / f"a.{suffix}")
    np.testing.assert_array_equal(pixels_of(tmp_path / f"a.{suffix}"), grey, strict=True)
