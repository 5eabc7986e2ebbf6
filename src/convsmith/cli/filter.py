"""The filter command."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

import convsmith as cs
from convsmith.cli.output import Json, print_json
from convsmith.cli.pictures import Picture, encoded, format_of, read_picture
from convsmith.cli.weights import read_weights
from convsmith.runtime.whole_files import refuse_to_replace, write_whole
from convsmith.spec.dtype import IMAGE_TYPES, DType, as_dtype

_TYPES = [dtype for dtype in IMAGE_TYPES if dtype is not DType.bfloat16]
_HOLDS = {"PNG": ("uint8", "uint16"), "JPEG": ("uint8",)}  # the other formats hold every type


def filter(
    source: Annotated[
        Path, typer.Argument(metavar="IN", help="A picture: PNG, JPEG, TIFF, BMP, WebP, GIF, PNM or .npy.")
    ],
    target: Annotated[Path, typer.Argument(metavar="OUT", help="The result; its name gives its format.")],
    gaussian: Annotated[str | None, typer.Option(metavar="SIGMA", help="Blur, by this many pixels.")] = None,
    sobel: Annotated[bool, typer.Option("--sobel", help="The magnitude of the gradient.")] = False,
    kernel: Annotated[Path | None, typer.Option(help="Correlate with these weights: .npy, or a text table.")] = None,
    flip: Annotated[bool, typer.Option("--flip", help="Reverse the kernel, for true convolution.")] = False,
    mode: Annotated[str, typer.Option(help="The border: reflect, constant, nearest, mirror or wrap.")] = "reflect",
    cval: Annotated[float, typer.Option(help="The value of a constant border.")] = 0.0,
    dtype: Annotated[str | None, typer.Option(help="The result's type, such as float32; by default IN's.")] = None,
    device: Annotated[str | None, typer.Option(help="auto, cuda, cuda:N, cpu or emulator.")] = None,
    arch: Annotated[str | None, typer.Option(help="Build for this GPU, such as sm_75.")] = None,
    tune: Annotated[str | None, typer.Option(help="off, estimate, quick or full.")] = None,
    json: Json = False,
) -> None:
    """Filter each colour channel of a picture. It computes in float, then rounds and saturates; alpha is kept."""
    if [gaussian is not None, sobel, kernel is not None].count(True) != 1:
        raise cs.InvalidProblem("give exactly one of --gaussian SIGMA, --sobel and --kernel FILE")
    if flip and kernel is None:
        raise cs.InvalidProblem("--flip reverses the weights of --kernel, and there are none")
    kind, weights = format_of(target), None if kernel is None else read_weights(kernel)
    refuse_to_replace(target, [kernel] if kernel else [])  # OUT may be IN, to filter a picture in place
    picture = read_picture(source)
    result_type = _result_type(picture, kind, dtype)

    x = picture.colour if picture.colour.dtype.name in map(str, IMAGE_TYPES) else picture.colour.astype(np.float64)
    common: dict[str, Any] = {"output": np.result_type(x, result_type, np.float32), "mode": mode, "cval": cval}
    chosen: dict[str, Any] = {"device": device, "arch": arch, "tune": tune}
    with cs.options(**{name: value for name, value in chosen.items() if value}):
        if gaussian is not None:
            sums = cs.ndimage.gaussian_filter(x, _sigma(gaussian), axes=(0, 1), **common)
        elif weights is not None:
            sums = (cs.ndimage.convolve if flip else cs.ndimage.correlate)(x, weights, axes=(0, 1), **common)
        else:
            planes = np.atleast_3d(x).transpose(2, 0, 1)
            sums = np.dstack([np.hypot(*(cs.ndimage.sobel(p, axis, **common) for axis in (0, 1))) for p in planes])

    # A 16-bit picture that goes into 8 bits is still the same picture. Other values are taken as they are.
    scale = 1 / 257 if (x.dtype.name, result_type.name) == ("uint16", "uint8") else 1
    colour, saturated = _rounded(sums.reshape(x.shape) * scale, result_type)
    alpha = None if picture.alpha is None or kind == "JPEG" else _alpha_as(picture.alpha, result_type, kind)
    write_whole(target, encoded(replace(picture, colour=colour, alpha=alpha), kind))

    if x.dtype.kind == "f" and result_type.kind != "f" and 0 < np.nanmax(np.abs(x), initial=0) <= 1:
        print(f"warning: {source}'s values are within 1, and were rounded as they are, not scaled", file=sys.stderr)
    if json:
        print_json({"path": str(target), "shape": colour.shape, "dtype": result_type.name, "saturated": saturated})
    else:
        note = f"; {saturated} values did not fit, and were saturated" if saturated else ""
        sizes = "x".join(map(str, colour.shape))
        print(f"Wrote {target}: {sizes} {result_type}{'' if alpha is None else ' with alpha'}{note}.")


def _sigma(text: str) -> float:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise cs.InvalidProblem(f"--gaussian is {text!r}; it must be a number of pixels, such as 1.5") from None


def _result_type(picture: Picture, kind: str, wanted: str | None) -> np.dtype[Any]:
    """Also refuses what the format would lose."""
    channels, alpha = np.atleast_3d(picture.colour).shape[2], picture.alpha
    if kind != "NPY" and channels not in ((1, 3) if kind == "JPEG" else (1, 2, 3, 4)):
        raise cs.InvalidProblem(f"IN has {channels} channels, which a {kind} file cannot hold; write a .npy file")
    if kind == "JPEG" and alpha is not None and (alpha < _opaque(alpha.dtype)).any():
        raise cs.InvalidProblem("IN has transparent pixels, which a JPEG file cannot hold; write a PNG or TIFF file")
    name = picture.colour.dtype.name if wanted is None else as_dtype(wanted, "--dtype", _TYPES).name
    if wanted and name not in _HOLDS.get(kind, (name,)):
        raise cs.InvalidProblem(f"--dtype is {name}, but a {kind} file holds {' or '.join(_HOLDS[kind])}")
    return np.dtype(name if name in _HOLDS.get(kind, (name,)) else "uint8")


def _opaque(dtype: np.dtype[Any]) -> float:
    return 1 if dtype.kind == "f" else np.iinfo(dtype).max


def _alpha_as(alpha: NDArray[Any], dtype: np.dtype[Any], kind: str) -> NDArray[Any]:
    """In a picture file, opaque stays opaque."""
    return _rounded(alpha * (1.0 if kind == "NPY" else _opaque(dtype) / _opaque(alpha.dtype)), dtype)[0]


def _rounded(values: NDArray[Any], dtype: np.dtype[Any]) -> tuple[NDArray[Any], int]:
    """Half to even, with NaN as 0 in an integer type; and how many values were out of range."""
    if dtype.kind == "f":
        most = float(np.finfo(dtype).max)
        fitted = np.where(np.isfinite(values), np.clip(values, -most, most), values)
        return fitted.astype(dtype), int(np.count_nonzero(np.abs(fitted) < np.abs(values)))
    limits, whole = np.iinfo(dtype), np.rint(values)
    most = limits.max if dtype.itemsize < 8 else np.nextafter(float(limits.max), 0)
    fitted = np.clip(np.nan_to_num(whole), limits.min, most)
    return fitted.astype(dtype), int(np.count_nonzero(fitted != whole))
