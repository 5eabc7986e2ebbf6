"""Reads ONNX's files and tensors, external data included."""

import math
import os
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.errors import ModelError, Unsupported
from convsmith.spec.dtype import DType

_TYPES = {
    **{1: DType.float32, 2: DType.uint8, 3: DType.int8, 4: DType.uint16, 5: DType.int16, 6: DType.int32},
    **{7: DType.int64, 9: DType.bool, 10: DType.float16, 11: DType.float64, 12: DType.uint32, 13: DType.uint64},
    **{16: DType.bfloat16, 17: DType.float8_e4m3fn},
}
_MAX_PROTO_BYTES = 2**31  # protobuf's own limit


def library() -> Any:
    try:
        import onnx
    except ImportError:
        raise Unsupported("reading ONNX needs the onnx package; install convsmith's 'onnx' extra") from None
    return onnx


def element_type(code: int) -> DType:
    if code not in _TYPES:
        known = library().TensorProto.DataType
        raise Unsupported(f"the type {known.Name(code) if code in known.values() else code}")
    return _TYPES[code]


def parsed(kind: str, source: Path | bytes, what: str) -> Any:
    """A message of this kind, such as "ModelProto", whatever the file's name."""
    message, origin = getattr(library(), kind)(), str(source) if isinstance(source, Path) else "the given bytes"
    from google.protobuf.message import DecodeError

    try:
        if isinstance(source, Path):
            if source.stat().st_size >= _MAX_PROTO_BYTES:
                raise ModelError(f"{origin} is too large for {what}, which keeps anything past 2 GiB in external data")
            source = source.read_bytes()
        message.ParseFromString(source)
    except OSError as error:
        raise ModelError(f"{origin} cannot be read: {error.strerror}") from None
    except (DecodeError, UnicodeError, RecursionError):
        hint = "; it is a Git LFS pointer, so run `git lfs pull`" if bytes(source).startswith(b"version https") else ""
        raise ModelError(f"{origin} is not {what}, or is cut short{hint}") from None
    return message


def _external_file(model: Path, location: str) -> Path:
    """It must lie in the model's folder; or if the model is a link, as in a hub's cache, beside its target."""
    named = PurePosixPath(location)
    file = Path(os.path.realpath(model.parent / named)) if "\0" not in location else Path()
    plain = not named.is_absolute() and ".." not in named.parts and not PureWindowsPath(location).drive
    if not plain or not (
        file.is_relative_to(model.absolute().parent.resolve()) or file.parent == model.resolve().parent
    ):
        raise ModelError(f"its external data, {location!r}, lies outside the model's folder")
    if not file.is_file():
        raise ModelError(f"its external data, {model.parent / named}, is missing")
    return file


def array_of(tensor: Any, model: Path | None, opened: set[Path] | None = None) -> NDArray[Any]:
    """`model` is the file that external data is relative to. The data's file joins those `opened`."""
    try:
        dtype, shape = element_type(tensor.data_type), tuple(tensor.dims)
        if min(shape, default=0) < 0:
            raise ModelError(f"its shape is {shape}")
        if tensor.data_location != library().TensorProto.EXTERNAL:
            return np.asarray(library().numpy_helper.to_array(tensor)).view(dtype.numpy).reshape(shape)
        if model is None:
            raise ModelError("it has external data, which only a model given by its path can have")
        entries, size_bytes = {e.key: e.value for e in tensor.external_data}, math.prod(shape) * dtype.size_bytes
        file, offset = _external_file(model, entries.get("location", "")), int(entries.get("offset") or 0)
        if (
            int(entries.get("length") or size_bytes) != size_bytes
            or not 0 <= offset <= file.stat().st_size - size_bytes
        ):
            raise ModelError(f"it needs {size_bytes} bytes from offset {offset}, which {file} does not hold")
        if opened is not None:
            opened.add(file)
        return np.fromfile(file, np.uint8, size_bytes, offset=offset).view(dtype.numpy).reshape(shape)
    except ModelError as error:
        raise ModelError(f"tensor {tensor.name!r}: {error}") from None
    except (OSError, TypeError, ValueError) as error:
        raise ModelError(f"tensor {tensor.name!r} is damaged: {error}") from None
