"""The inputs of `convsmith run`: arrays from files or photographs, or random ones."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.cli.flags import integers
from convsmith.cli.pictures import NPY_MAGIC, SUFFIXES, array_in, read_picture
from convsmith.engine.dispatch import in_order
from convsmith.engine.serialize.safe_zip import opened
from convsmith.errors import InvalidProblem, ModelError, Unsupported
from convsmith.frontends.compiler import compile
from convsmith.frontends.onnx_files import array_of, parsed
from convsmith.graph.model import Port
from convsmith.graph.views import Shape
from convsmith.ops.layers import interpolate
from convsmith.settings import options
from convsmith.spec.dtype import DType

_PICTURE_MAGICS = (b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff")
_RANDOM, _BESIDE_SAMPLES = "random data", (".txt", ".md", ".json", ".csv", ".xml", ".db", ".ini")
_RAW = (".bin", ".raw", ".dat")
_COLOURS = (1, 3, 4)


def _named(text: str, ports: Sequence[Port]) -> tuple[str | None, str]:
    """NAME=VALUE or VALUE. Either may hold an equals sign, so the ports' names decide."""
    for port in sorted(ports, key=lambda port: -len(port.name)):
        if text.startswith(f"{port.name}="):
            return port.name, text[len(port.name) + 1 :]
    name, equals, value = text.partition("=")
    return (name, value) if equals and not os.path.lexists(text) else (None, text)


def _assigned(ports: Sequence[Port], entries: Sequence[tuple[str | None, Any]]) -> list[Any]:
    """The entries without a name go to the other ports, in order."""
    named = {name: value for name, value in entries if name is not None}
    unnamed = [value for name, value in entries if name is None]
    if len(named) + len(unnamed) < len(entries):
        raise InvalidProblem("an input is given twice")
    found = in_order(ports, (), named, "input")
    rest = iter(in_order([port for port in ports if port.name not in named], unnamed, {}, "input"))
    return [next(rest) if value is None else value for value in found]


def shapes_in(text: str, ports: Sequence[Port], flag: str = "--in-shapes") -> list[Shape | None]:
    """One value of --in-shapes: a shape for some or all of the inputs, with commas between."""
    is_list = len(ports) == 1 or not re.search(r"[xX\u00d7_=;]", text)  # such as 1,3,224,224
    entries = []
    for part in [text] if is_list else re.split(r"[;,]\s*", text.strip(" ;,")):
        name, sizes = _named(re.sub(r":(?=[^:=]*$)", "=", part.strip()), ports)  # trtexec writes NAME:SHAPE
        entries.append((name, () if sizes == "scalar" else integers(flag, sizes, "1x3x224x224 or 1_3_224_224")))
    if any(size < 0 for _, shape in entries for size in shape):
        raise InvalidProblem(f"{flag} is {text!r}; no size may be negative")
    return _assigned(ports, entries)


def known_shape(port: Port, given: Shape | None) -> Shape:
    if given is not None:
        return given
    if port.shape is None or not all(isinstance(size, int) for size in port.shape):
        raise InvalidProblem(f"the input {port} has open sizes; give them with --in-shapes")
    return tuple(size for size in port.shape if isinstance(size, int))


def _numbers(flag: str, text: str, channels: int) -> NDArray[Any]:
    try:
        values = np.array([float(part) for part in re.split(r"[\s,]+", text.strip(" ()[]"))])
    except ValueError:
        values = np.zeros(0)
    if len(values) not in (1, channels) or not np.isfinite(values).all() or (flag == "--std" and not values.all()):
        raise InvalidProblem(
            f"{flag} is {text!r}; it must be one number, or {channels} with commas between; --std not 0"
        )
    return values.reshape(-1, 1, 1)


@dataclass
class Photograph:
    """How one becomes an input: scaled to 0..1, resized, cropped at the centre, less `mean`, over `std`."""

    resize: str | None = None
    mean: str | None = None
    std: str | None = None
    was_read: bool = False

    def require_used(self) -> None:
        """Once every input and calibration sample has been read."""
        given = [f"--{name}" for name in ("resize", "mean", "std") if getattr(self, name) is not None]
        if given and not self.was_read:
            raise InvalidProblem(
                f"{' and '.join(given)} would have no effect, as no input is a photograph; an array is taken as it is"
            )

    def read(self, path: Path, port: Port, given: Shape | None) -> NDArray[Any]:
        self.was_read = True
        sizes: list[Any] = [size if isinstance(size, int) else None for size in given or port.shape or (None,) * 4]
        if len(sizes) not in (3, 4):
            raise InvalidProblem(f"{path} is a picture, which does not suit the input {port}")
        last = sizes[-3] not in (*_COLOURS, None) or (sizes[-3] is None and sizes[-1] in _COLOURS)
        channels, *sides = [sizes[-1], *sizes[-3:-1]] if last else sizes[-3:]
        image = self._fitted(self._planes(path, port, channels or 3), sides)
        if DType[port.dtype].is_integer and not (self.mean or self.std):
            image = np.rint(image * 255)
        else:
            image = (image - _numbers("--mean", self.mean or "0", len(image))) / _numbers(
                "--std", self.std or "1", len(image)
            )
        image = np.moveaxis(image, 0, -1) if last else image
        return converted(np.broadcast_to(image, (*(n or 1 for n in sizes[:-3]), *image.shape)), port, path)

    @staticmethod
    def _planes(path: Path, port: Port, channels: int) -> NDArray[Any]:
        picture = read_picture(path)
        top = np.iinfo(picture.colour.dtype).max if picture.colour.dtype.kind in "iu" else 1
        planes: NDArray[Any] = np.moveaxis(np.atleast_3d(picture.colour), -1, 0).astype(np.float32) / np.float32(top)
        if channels not in _COLOURS or len(planes) not in (1, 3):
            raise InvalidProblem(f"{path} is a picture of {len(planes)} channels, which does not suit the input {port}")
        if channels == 1:
            return (
                planes
                if len(planes) == 1
                else np.tensordot(np.array([0.299, 0.587, 0.114], np.float32), planes, 1)[None]
            )
        alpha = np.ones(planes.shape[1:]) if picture.alpha is None else picture.alpha / top
        return np.concatenate([np.broadcast_to(planes, (3, *alpha.shape)), alpha[None]], dtype=np.float32)[:channels]

    def _fitted(self, planes: NDArray[Any], sides: Sequence[int | None]) -> NDArray[Any]:
        old = planes.shape[1:]
        new = [side or size for side, size in zip(sides, old, strict=True)]
        if self.resize is not None:
            new = list(integers("--resize", self.resize, "256 or 480x640"))
            if len(new) > 2 or not all(0 < side <= 2**15 for side in new):
                raise InvalidProblem(f"--resize is {self.resize!r}; it must be the shorter side, or HxW, up to 32768")
            new = [int(new[0] * size / min(old)) for size in old] if len(new) == 1 else new
        kept = [side or size for side, size in zip(sides, new, strict=True)]
        if any(side > size for side, size in zip(kept, new, strict=True)):
            raise InvalidProblem(f"--resize gives {new[0]}x{new[1]}, but the input needs {kept[0]}x{kept[1]}")
        with options(device="cpu", family=None, config=None):
            engine = compile(lambda x: interpolate(x, new, mode="bilinear", antialias=True), planes[None])
        resized: NDArray[Any] = engine(planes[None])[0]
        top, left = ((size - side) // 2 for side, size in zip(kept, new, strict=True))
        return resized[:, top : top + kept[0], left : left + kept[1]]


def converted(array: NDArray[Any], port: Port, origin: object) -> NDArray[Any]:
    """To the port's type. Floats are rounded; any other change of a value is an error."""
    dtype = DType[port.dtype]
    if array.dtype.kind not in "biuf" and array.dtype.name not in ("bfloat16", "float8_e4m3fn"):
        raise InvalidProblem(f"{origin} holds values of type {array.dtype}; they must be real numbers")
    with np.errstate(all="ignore"):
        result = np.asarray(array.astype(dtype.numpy), order="C")
        fits = result == array if dtype.is_integer else np.isfinite(result) == np.isfinite(array)
    if not fits.all():
        raise InvalidProblem(f"{origin} holds {array[~fits].flat[0]}, which does not fit the input {port}")
    return np.asarray(result)


def _npy(file: Any, origin: object) -> NDArray[Any]:
    array = array_in(file, origin)
    return array.view(DType.bfloat16.numpy) if array.dtype == np.dtype("V2") else array  # NumPy has no name for it


def _archived(path: Path, ports: Sequence[Port], name: str | None) -> list[tuple[str | None, Any]]:
    with opened(path, ".npz file") as archive:
        arrays = {
            each.removesuffix(".npy"): _npy(archive.open(each), f"{each} in {path}") for each in archive.namelist()
        }
    if name is not None and (name in arrays or len(arrays) == 1):
        arrays = {name: arrays.get(name, next(iter(arrays.values())))}
    elif name is not None or not arrays:
        raise InvalidProblem(f"{path} holds {list(arrays)}, and none of those is {name or ports[0].name!r}")
    anonymous = len(arrays) == len(ports) == 1 or all(re.fullmatch(r"arr_\d+", key) for key in arrays)
    return [(name if anonymous else key, (path, array)) for key, array in arrays.items()]


def _raw(path: Path, port: Port, given: Shape | None) -> NDArray[Any]:
    """One open size follows from the file's length."""
    dtype, size_bytes = DType[port.dtype], path.stat().st_size
    sizes = [size if isinstance(size, int) else -1 for size in port.shape or ()]
    if given is not None or sizes.count(-1) != 1:
        sizes = list(known_shape(port, given))
    unit = abs(math.prod(sizes)) * dtype.size_bytes
    if (size_bytes % unit or not size_bytes) if -1 in sizes and unit else size_bytes != unit:
        raise InvalidProblem(
            f"{path} has {size_bytes} bytes, but as raw data for {port._replace(shape=given or port.shape)} it needs "
            f"{'a multiple of ' if -1 in sizes else ''}{unit}; "
            "it is taken for raw as it is no .npy, .npz, .pb or picture"
        )
    return np.fromfile(path, np.uint8).view(dtype.numpy).reshape(sizes)


def _random(port: Port, shape: Shape, random: np.random.Generator) -> NDArray[Any]:
    """Integers may be indices, and so stay small; bytes are pixels."""
    dtype = DType[port.dtype]
    if not dtype.is_integer:
        return np.asarray(random.standard_normal(shape, np.float32)).astype(dtype.numpy)
    return np.asarray(random.integers(256 if dtype is DType.uint8 else 2, size=shape)).astype(dtype.numpy)


def _from_file(path: Path, port: Port, shape: Shape | None, photograph: Photograph) -> NDArray[Any]:
    start, suffix = _start_of(path), path.suffix.lower()
    if start.startswith(NPY_MAGIC) or suffix == ".npy":
        with path.open("rb") as file:
            return _npy(file, path)
    if suffix in SUFFIXES or (start.startswith(_PICTURE_MAGICS) and suffix not in _RAW):
        return photograph.read(path, port, shape)
    if suffix != ".pb":
        return _raw(path, port, shape)
    try:
        return array_of(parsed("TensorProto", path, "an ONNX tensor"), path)
    except (ModelError, Unsupported) as error:
        raise InvalidProblem(f"{path} is not an ONNX tensor that convsmith can read: {error}") from None


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(8)


def read_inputs(
    ports: Sequence[Port], files: Sequence[str], shapes: Sequence[Shape | None], photograph: Photograph, seed: int
) -> tuple[list[NDArray[Any]], list[str]]:
    """An array for each port, and where each came from. A port that has no file gets random data."""
    entries: list[tuple[str | None, Any]] = []
    for name, text in (_named(each, ports) for each in files):
        path = Path(text).expanduser()
        is_archive = path.suffix.lower() == ".npz" or (
            _start_of(path).startswith(b"PK\3\4") and path.suffix not in _RAW
        )
        entries += _archived(path, ports, name) if is_archive else [(name, (path, None))]
    arrays, origins, random = [], [], np.random.default_rng(seed)
    for port, entry, shape in zip(ports, _assigned(ports, entries), shapes, strict=True):
        path, array = entry or (Path(_RANDOM), _random(port, known_shape(port, shape), random))
        array = _from_file(path, port, shape, photograph) if array is None else array
        if shape is not None and array.shape != shape:
            raise InvalidProblem(f"{path} has shape {array.shape}, but --in-shapes gives {shape} for {port.name!r}")
        arrays.append(converted(array, port, path))
        origins.append(str(path))
    return arrays, origins


def sample_files(folder: Path) -> list[Path]:
    folder = folder.expanduser()
    found = [folder] if folder.is_file() else sorted(filter(Path.is_file, folder.rglob("*")))
    paths = [path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts)]
    paths = [path for path in paths if path.suffix.lower() not in _BESIDE_SAMPLES]
    if not paths:
        raise InvalidProblem(f"--calibrate is {folder}; it must be a folder of photographs, .npy or .npz files")
    return paths


def read_samples(
    folder: Path, ports: Sequence[Port], in_shapes: str | None, photograph: Photograph
) -> Iterator[list[NDArray[Any]]]:
    """Each file in the folder, or below it, is one batch. For several inputs, it is an .npz that holds them all."""
    paths = sample_files(folder)
    shapes = shapes_in(in_shapes, ports) if in_shapes else [None] * len(ports)
    for path in paths:
        is_array = path.suffix.lower() in (".npy", ".npz", ".pb")  # which has a shape of its own
        arrays, origins = read_inputs(
            ports, [str(path.absolute())], [None] * len(ports) if is_array else shapes, photograph, 0
        )
        if lacking := [port.name for port, origin in zip(ports, origins, strict=True) if origin == _RANDOM]:
            raise InvalidProblem(
                f"{path} lacks the input {lacking[0]!r}; each sample must be an .npz of all the inputs"
            )
        yield arrays
