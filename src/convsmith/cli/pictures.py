"""Reads and writes pictures. Each format is decoded by one library, and its first bytes say which it is.

tifffile reads every TIFF. Pillow reads the other formats, except for PNG's 16-bit colour, which it would cut to 8 bits.
"""

import io
import re
import warnings
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from convsmith.errors import Error, InvalidProblem, Unsupported

NPY_MAGIC = b"\x93NUMPY"
FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".tif": "TIFF", ".tiff": "TIFF", ".npy": "NPY"}
_PILLOW_FORMATS = ("PNG", "JPEG", "BMP", "WEBP", "GIF", "PPM")
SUFFIXES = (*FORMATS.keys() - {".npy"}, ".jfif", ".bmp", ".webp", ".gif", ".ppm", ".pgm", ".pbm", ".pnm")
_ORIENTATION, _ICC_PROFILE = 274, 34675  # TIFF and EXIF tags
_PREMULTIPLIED = 1  # as the value of TIFF's ExtraSamples
_JPEG_QUALITY = 95


@dataclass(frozen=True)
class Picture:
    """Upright, and H x W x channels or H x W."""

    colour: NDArray[Any]
    alpha: NDArray[Any] | None = None
    profile: bytes | None = None  # ICC

    @classmethod
    def of(cls, pixels: NDArray[Any], profile: bytes | None) -> "Picture":
        """The second of two channels, or the fourth of four, is alpha."""
        pixels = pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
        if pixels.ndim == 2 or pixels.shape[2] not in (2, 4):
            return cls(pixels, None, profile)
        return cls(pixels[..., :3] if pixels.shape[2] == 4 else pixels[..., 0], pixels[..., -1], profile)

    @property
    def pixels(self) -> NDArray[Any]:
        return self.colour if self.alpha is None else np.dstack([self.colour, self.alpha])


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        package = "Pillow" if name.startswith("PIL") else name
        raise Unsupported(f"this picture needs {package}; install convsmith's 'images' extra") from None


def format_of(path: Path) -> str:
    if path.suffix.lower() not in FORMATS:
        raise InvalidProblem(f"OUT is {str(path)!r}; its name must end in one of {', '.join(FORMATS)}")
    return FORMATS[path.suffix.lower()]


def array_in(file: IO[bytes], origin: object) -> NDArray[Any]:
    """Of a .npy file, without unpickling."""
    try:
        array: NDArray[Any] = np.lib.format.read_array(file, allow_pickle=False)
    except Exception as error:  # a damaged header raises whatever Python's parser does
        raise InvalidProblem(f"{origin} is not a whole .npy file of numbers: {error}") from None
    return array


def read_npy(path: Path) -> NDArray[Any]:
    with path.open("rb") as file:
        array = array_in(file, path)
    if array.dtype.kind not in "biuf":
        raise InvalidProblem(f"{path} holds values of type {array.dtype}; they must be real numbers")
    return array.astype(np.uint8 if array.dtype == bool else array.dtype.newbyteorder("="), copy=False)


def read_picture(path: Path) -> Picture:
    with path.open("rb") as file:
        start = file.read(32)
    read = next((reader for signature, reader in _READERS.items() if re.match(signature, start, re.DOTALL)), _by_pillow)
    try:
        with warnings.catch_warnings(action="ignore"):
            return read(path)
    except (Error, MemoryError):
        raise
    except Exception as error:  # decoders raise many kinds
        raise InvalidProblem(f"{path} cannot be read as a picture: {error}") from None


def _npy(path: Path) -> Picture:
    if (array := read_npy(path)).ndim not in (2, 3) or not array.size:
        raise InvalidProblem(f"{path} has shape {array.shape}; a picture is H x W or H x W x channels, and not empty")
    return Picture(array)


def _by_pillow(path: Path) -> Picture:
    with _library("PIL.Image").open(path, formats=_PILLOW_FORMATS) as file:
        if file.format != "MPO":  # a camera's JPEG, whose further frames are previews
            _check_single(path, getattr(file, "n_frames", 1))
        image, profile = _library("PIL.ImageOps").exif_transpose(file), file.info.get("icc_profile")
    if image.mode[0] not in "IF":
        grey, alpha = image.mode in ("1", "L", "LA", "La"), image.has_transparency_data
        profile = None if image.mode in ("CMYK", "LAB") else profile
        image = image.convert(("L" if grey else "RGB") + "A" * alpha)
    # Pillow holds the 16-bit grey of a PGM file in 32 bits.
    return Picture.of(np.asarray(image, np.uint16 if image.mode == "I" else None), profile)


def _deep_png(path: Path) -> Picture:
    """imagecodecs gives only the samples, so the orientation and the profile come from Pillow."""
    with _library("PIL.Image").open(path) as file:
        _check_single(path, file.n_frames)
        orientation, profile = file.getexif().get(_ORIENTATION), file.info.get("icc_profile")
    return Picture.of(_upright(_library("imagecodecs").png_decode(path.read_bytes()), orientation), profile)


def _tiff(path: Path) -> Picture:
    with _library("tifffile").TiffFile(path) as file:
        _check_single(path, len(file.pages))
        page = file.pages.first
        samples, orientation, profile = page.asarray(), *map(page.tags.valueof, (_ORIENTATION, _ICC_PROFILE))
        if page.axes not in ("YX", "YXS", "SYX") or page.samplesperpixel > 4 or samples.dtype.kind not in "biuf":
            raise Unsupported(f"{path} holds {samples.dtype} samples on the axes {page.axes}; save it as .npy")
        pixels = _grey_or_rgb(path, page, np.moveaxis(samples, 0, -1) if page.axes == "SYX" else samples)
    return Picture.of(_upright(pixels, orientation), None if page.photometric.name == "SEPARATED" else profile)


def _grey_or_rgb(path: Path, page: Any, samples: NDArray[Any]) -> NDArray[Any]:
    """tifffile gives a TIFF's samples as they are stored, and its tags say what they stand for."""
    kind, bits = page.photometric.name, page.bitspersample
    if kind == "PALETTE" and samples.ndim == 2:
        return np.asarray(page.colormap.T >> 8, np.uint8)[samples.astype(np.intp)]
    if bits < 8:
        samples = np.rint(samples * (255 / (2**bits - 1))).astype(np.uint8)
    if kind == "MINISWHITE" and samples.ndim == 2 and samples.dtype == np.uint8:
        return ~samples
    if kind == "SEPARATED" and samples.shape[2:] == (4,) and samples.dtype == np.uint8:
        return np.asarray(np.rint(~samples[..., :3] * (~samples[..., 3:] / 255)), np.uint8)
    if kind not in ("MINISBLACK", "RGB") and not (kind == "YCBCR" and page.compression.name == "JPEG"):
        name = {"MINISWHITE": "white-is-zero", "SEPARATED": "CMYK"}.get(kind, kind)
        raise Unsupported(f"{path} is a {name} TIFF of {bits} bits; convert it to grey or RGB, or save it as .npy")
    if page.extrasamples == (_PREMULTIPLIED,) and samples.dtype.kind == "u":
        top = np.iinfo(samples.dtype).max
        samples[..., :-1] = np.rint(np.minimum(samples[..., :-1] / np.maximum(samples[..., -1:], 1), 1) * top)
    return samples


_READERS = {
    re.escape(NPY_MAGIC): _npy,
    rb"II[*+]\0|MM\0[*+]": _tiff,
    rb"\x89PNG.{20}\x10[\x02\x04\x06]": _deep_png,  # the header's bit depth and colour type
}


def _check_single(path: Path, frames: int) -> None:
    if frames > 1:
        raise Unsupported(f"{path} holds {frames} pictures, and all but one would be lost; save them one to a file")


def _upright(pixels: NDArray[Any], orientation: int | None) -> NDArray[Any]:
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def encoded(picture: Picture, kind: str) -> bytes:
    """The picture's type and channels must suit the format."""
    pixels, file = picture.pixels, io.BytesIO()
    if kind == "NPY":
        np.save(file, pixels)
        return file.getvalue()
    pixels = np.ascontiguousarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    if pixels.dtype == np.uint8 or (pixels.ndim == 2 and pixels.dtype in (np.uint16, np.float32)):
        options = {"JPEG": {"quality": _JPEG_QUALITY}}.get(kind, {})
        _library("PIL.Image").fromarray(pixels).save(file, kind, icc_profile=picture.profile, **options)
    elif kind == "PNG":
        file.write(_library("imagecodecs").png_encode(pixels))
    else:
        channels = 1 if pixels.ndim == 2 else pixels.shape[2]
        _library("tifffile").imwrite(
            file,
            pixels,
            photometric="rgb" if channels > 2 else "minisblack",
            extrasamples=["unassalpha"] if channels in (2, 4) else None,
            iccprofile=picture.profile,
        )
    return file.getvalue()
