"""`convsmith filter`: the pictures and kernel files that people have."""

import json

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from scipy import ndimage
from typer.testing import CliRunner

import convsmith as cs
from convsmith.cli.app import app
from convsmith.cli.pictures import read_picture
from convsmith.cli.weights import read_weights

TABLE = [[0.5, -1, 2], [0, 1.25, 3]]


def run(*arguments):
    return CliRunner().invoke(app, ["filter", *map(str, arguments), "--device", "cpu"], catch_exceptions=False)


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(np.iinfo(dtype).max + 1, size=shape).astype(dtype)


def blurred(pixels):
    return ndimage.gaussian_filter(pixels.astype(float), 1.5, axes=(0, 1))


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_depth_and_alpha_are_kept(tmp_path, suffix, dtype, channels):
    pixels, source, target = (
        noise(9, 13, channels, dtype=dtype).squeeze(),
        tmp_path / f"in.{suffix}",
        tmp_path / f"out.{suffix}",
    )
    if suffix == "png":
        source.write_bytes(imagecodecs.png_encode(pixels))
    else:
        extra = ["unassalpha"] * (1 - channels % 2)
        tifffile.imwrite(
            source, pixels, photometric="rgb" if channels > 2 else "minisblack", extrasamples=extra, compression="lzw"
        )
    run(source, target, "--gaussian", "1.5")
    result = imagecodecs.png_decode(target.read_bytes()) if suffix == "png" else tifffile.imread(target)
    expected = blurred(pixels)
    if channels % 2 == 0:
        expected[..., -1] = pixels[..., -1]
    assert result.dtype == dtype
    np.testing.assert_allclose(result, expected, rtol=0, atol=0.52)


@pytest.mark.parametrize(("mode", "suffix", "seen"), [("P", "png", "RGB"), ("1", "png", "L"), ("CMYK", "jpg", "RGB")])
def test_colours_are_filtered_rather_than_their_codes(tmp_path, mode, suffix, seen):
    Image.fromarray(noise(9, 13, 3)).convert(mode).save(source := tmp_path / f"in.{suffix}")
    run(source, tmp_path / "out.npy", "--gaussian", "1,5")
    expected = blurred(np.asarray(Image.open(source).convert(seen)))
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, rtol=0, atol=0.51)


def test_a_palette_keeps_its_transparency(tmp_path):
    image = Image.fromarray(noise(9, 13, 3)).quantize(4)
    image.save(tmp_path / "in.png", transparency=2)
    run(tmp_path / "in.png", tmp_path / "out.png", "--sobel")
    assert ((np.asarray(Image.open(tmp_path / "out.png"))[..., 3] == 0) == (np.asarray(image) == 2)).all()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(tmp_path, orientation):
    image = Image.fromarray(pixels := noise(5, 8, 3))
    image.getexif()[274] = orientation
    upright = np.asarray(ImageOps.exif_transpose(image))
    for name in ("in.png", "in.tif"):
        image.save(tmp_path / name, exif=image.getexif())
        np.testing.assert_array_equal(read_picture(tmp_path / name).colour, upright)
    tifffile.imwrite(tmp_path / "deep.tif", pixels.astype(np.uint16), extratags=[(274, "H", 1, orientation)])
    np.testing.assert_array_equal(read_picture(tmp_path / "deep.tif").colour, upright)
    image.save(tmp_path / "in.jpg", exif=image.getexif())
    run(tmp_path / "in.jpg", tmp_path / "out.jpg", "--gaussian", 1)
    assert np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "out.jpg"))).shape == upright.shape


def test_results_are_rounded_and_saturated(tmp_path):
    np.save(tmp_path / "in.npy", np.array([[0, 1, 200, 3, 0]], np.uint8))
    (tmp_path / "k.txt").write_text("-1 1.7 0")
    said = run(tmp_path / "in.npy", tmp_path / "out.png", "--kernel", tmp_path / "k.txt", "--json")
    assert np.asarray(Image.open(tmp_path / "out.png")).tolist() == [[0, 2, 255, 0, 0]]
    assert json.loads(said.stdout)["saturated"] == 3
    run(tmp_path / "in.npy", tmp_path / "out.npy", "--kernel", tmp_path / "k.txt", "--flip", "--dtype", "float32")
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), [[-1, -198.3, 337, 5.1, 0]], rtol=1e-6)


def test_sobel_is_the_magnitude_in_each_channel(tmp_path):
    tifffile.imwrite(tmp_path / "in.tif", pixels := noise(9, 13, 3).astype(np.float32), photometric="rgb")
    run(tmp_path / "in.tif", tmp_path / "out.tif", "--sobel", "--mode", "nearest")
    expected = [np.hypot(*(ndimage.sobel(plane, axis, mode="nearest") for axis in (0, 1))) for plane in pixels.T]
    np.testing.assert_allclose(tifffile.imread(tmp_path / "out.tif").T, expected, rtol=1e-6)


def test_sixteen_bits_are_scaled_into_a_jpeg(tmp_path):
    Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)).save(tmp_path / "in.png")
    run(tmp_path / "in.png", tmp_path / "out.jpg", "--gaussian", 1)
    assert (np.asarray(Image.open(tmp_path / "out.jpg")) == 100).all()


@pytest.mark.parametrize(
    ("source", "target", "flags", "message"),
    [
        ("rgba.png", "out.png", [], "exactly one of"),
        ("rgba.png", "out.png", ["--sobel", "--gaussian", 1], "exactly one of"),
        ("rgba.png", "out.bmp", ["--sobel"], "must end in"),
        ("rgba.png", "out.jpg", ["--sobel"], "transparent pixels"),
        ("rgba.png", "out.png", ["--gaussian", -1], "sigma is -1"),
        ("rgba.png", "out.png", ["--gaussian", "nan"], "sigma is nan"),
        ("rgba.png", "out.png", ["--sobel", "--mode", "edge"], "mode is 'edge'"),
        ("rgba.png", "out.png", ["--sobel", "--dtype", "float32"], "PNG file holds uint8 or uint16"),
        ("cut.png", "out.png", ["--sobel"], "cannot be read"),
        ("text.png", "out.png", ["--sobel"], "cannot be read as a picture"),
        ("stack.tif", "out.png", ["--sobel"], "holds 2 pictures"),
        ("objects.npy", "out.png", ["--sobel"], "not a whole .npy file of numbers"),
        ("line.npy", "out.png", ["--sobel"], r"shape \(5,\)"),
        ("bands.npy", "out.png", ["--sobel"], "7 channels"),
    ],
)
def test_bad_input_leaves_out_as_it_was(tmp_path, source, target, flags, message):
    (image := Image.fromarray(noise(40, 40, 4))).save(tmp_path / "rgba.png")
    image.save(tmp_path / "stack.tif", save_all=True, append_images=[image])
    (tmp_path / "cut.png").write_bytes((tmp_path / "rgba.png").read_bytes()[:900])
    (tmp_path / "text.png").write_text("hello")
    for name, array in (("objects", np.array([{}])), ("line", noise(5)), ("bands", noise(4, 4, 7))):
        np.save(tmp_path / name, array)
    (tmp_path / target).write_text("precious")
    with pytest.raises(cs.Error, match=message):
        run(tmp_path / source, tmp_path / target, *flags)
    assert (tmp_path / target).read_text() == "precious"


def test_a_full_disk_leaves_no_part_of_a_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    Image.fromarray(noise(9, 9)).save(picture := tmp_path / "in.png")
    before = picture.read_bytes()
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match=r"No space.*in\.png"):
        run(picture, picture, "--sobel")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


@pytest.mark.parametrize(
    "text",
    [
        "0.5 -1 2\n0 1.25 3",
        "  .5   -1  +2.\r\n\r\n 0  125e-2  3\r\n",
        "0.5\t-1\t2\r0\t1.25\t3\r",
        "\t0,5\t\t-1\t2\t\n\t0\t\t1,25\t3\t\n",
        "0.5,-1,2\n0,1.25,3\n,,\n",
        "0.5, -1, 2,\n0, 1.25, 3,",
        "sep=;\n0,5;-1;2\n;;\n0;1,25;3",
        "0,5 \u22121 2\n0\u00a01,25 3",
        '"0,5",-1,2\n0,"1,25",3',
        "# a; b, c\n% d\n1/2 -1 2 // e\n0 5/4 3  # f",
        "[[ 0.5, -1.  ,  2.  ],\n [ 0.  ,  1.25,  3.  ]]",
        "[0.5 -1 2;\n 0 1.25 3]",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_kernel_tables(tmp_path, text, encoding):
    (tmp_path / "k.csv").write_bytes(text.encode(encoding))
    assert read_weights(tmp_path / "k.csv").tolist() == TABLE


@pytest.mark.parametrize(
    ("text", "table"),
    [("1,2,1", [[1, 2, 1]]), ("1\n2", [[1], [2]]), ("1,0\n0,-1", [[1, 0], [0, -1]]), ("1, 1", [[1, 1]])],
)
def test_rows_columns_and_pairs(tmp_path, text, table):
    (tmp_path / "k.txt").write_text(text)
    assert read_weights(tmp_path / "k.txt").tolist() == table
    np.save(tmp_path / "k.npy", np.array(table, ">i2").squeeze(0) if len(table) == 1 else table)
    assert read_weights(tmp_path / "k.npy").tolist() == table


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# two\n0,5\n0,25", "line 2 .* ambiguous: '0,5'"),
        ("0,5;1\n0.5;1", "line 2 .* both decimal points and decimal commas"),
        ("1 2 1\n\n2 4\n1 2 1", "line 3 .* has 2 numbers, but line 1 has 3"),
        ("1,2,1\n2,4,2\n1,2", "line 3 .* has 2 numbers"),
        ("0,5 1 2\n0,5 1", "line 2 .* has 2 numbers"),
        ("1,,1", "line 1 .* empty cell"),
        ("1\t\t2\n\t3\t4", "line 1 .* empty cell"),
        ("a,b\n1,2", "line 1 .* 'a'"),
        ("1 2\n1 nan", "line 2 .* 'nan'"),
        ("1 1e999", "line 1 .* '1e999'"),
        ("1 1/0", "line 1 .* '1/0'"),
        ("1.000,5;2", "line 1 .* '1.000,5'"),
        ("1 2; 3 4", "line 1 .* '1 2'"),
        ("#DIV/0!,1\n1,2.5", "line 1 .* spreadsheet error '#DIV/0!'"),
        ("#### note\n1;#N/A", "line 2 .* spreadsheet error '#N/A'"),
        ("# nothing\n", "holds no weights"),
    ],
)
def test_unclear_tables_name_the_line(tmp_path, text, message):
    (tmp_path / "k.txt").write_text(text)
    with pytest.raises(cs.InvalidProblem, match=message):
        read_weights(tmp_path / "k.txt")
