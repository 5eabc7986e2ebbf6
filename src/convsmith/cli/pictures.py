"""Reads and writes pictures: PNG, JPEG, TIFF and .npy.

Pillow holds colour in 8 bits, and would quietly cut deeper pictures down; those go through imagecodecs and tifffile.
"""

import io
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
_TIFF_MAGICS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ORIENTATION, _BITS_PER_SAMPLE, _ICC_PROFILE = 274, 258, 34675  # TIFF and EXIF tags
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
    """The content decides the format, whatever the name."""
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(NPY_MAGIC):
        if (array := read_npy(path)).ndim not in (2, 3) or not array.size:
            raise InvalidProblem(
                f"{path} has shape {array.shape}; a picture is H x W or H x W x channels, and not empty"
            )
        return Picture(array)
    pillow = _library("PIL.Image")
    try:
        with warnings.catch_warnings(action="ignore"), pillow.open(path, formats=("PNG", "JPEG", "TIFF")) as image:
            return _opened(path, image, start)
    except pillow.UnidentifiedImageError:
        if not start.startswith(_TIFF_MAGICS):
            raise InvalidProblem(f"{path} is not a PNG, JPEG, TIFF or .npy file") from None
    except (Error, MemoryError):
        raise
    except Exception as error:  # decoders raise many kinds
        raise InvalidProblem(f"{path} cannot be read: {error}") from None
    return _deep_tiff(path)


def _opened(path: Path, image: Any, start: bytes) -> Picture:
    if image.format != "MPO":  # a camera's JPEG, whose further frames are previews
        _check_single(path, getattr(image, "n_frames", 1))
    profile, several = image.info.get("icc_profile"), len(image.getbands()) > 1
    if image.format == "TIFF" and max(image.tag_v2.get(_BITS_PER_SAMPLE, (1,))) > 8 and (several or image.mode == "I"):
        return _deep_tiff(path)
    if image.format == "PNG" and start[24] == 16 and several:
        pixels = _library("imagecodecs").png_decode(path.read_bytes())
        return Picture.of(_upright(pixels, image.getexif().get(_ORIENTATION)), profile)

    image = _library("PIL.ImageOps").exif_transpose(image)
    if image.mode[0] not in "IF":
        grey, alpha = image.mode in ("1", "L", "LA", "La"), image.has_transparency_data
        profile = None if image.mode in ("CMYK", "LAB") else profile
        image = image.convert(("L" if grey else "RGB") + "A" * alpha)
    return Picture.of(np.asarray(image), profile)


def _deep_tiff(path: Path) -> Picture:
    tifffile = _library("tifffile")
    try:
        with tifffile.TiffFile(path) as file:
            page, count = file.pages.first, len(file.pages)
            pixels, orientation, profile = page.asarray(), *map(page.tags.valueof, (_ORIENTATION, _ICC_PROFILE))
    except Exception as error:  # decoders raise many kinds
        raise InvalidProblem(f"{path} cannot be read: {error}") from None
    _check_single(path, count)
    plain = page.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
    if not plain or page.axes not in ("YX", "YXS", "SYX") or page.samplesperpixel > 4 or pixels.dtype.kind not in "iuf":
        raise Unsupported(f"{path} is a deep TIFF that is neither grey nor RGB; convert it, or save it as .npy")
    return Picture.of(_upright(np.moveaxis(pixels, 0, -1) if page.axes == "SYX" else pixels, orientation), profile)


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
