"""A handler for XLA's foreign function interface, written with ctypes so that installing needs no compiler.

The structs are those of xla/ffi/api/c_api.h, up to the last field that we use.
"""

import ctypes
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p, sizeof
from typing import Any

_API_VERSION = (0, 3)  # the newest that these structs have been checked against
_METADATA_EXTENSION, _INTERNAL_ERROR = 1, 13
# It takes the call's one integer attribute, the addresses of its operands and then of its results, and XLA's stream.
Call = Callable[[int, list[int], int], None]


def _struct(**fields: Any) -> Any:
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


def _versioned(**fields: Any) -> Any:
    return _struct(struct_size=c_size_t, extension_start=c_void_p, **fields)


_Version = _versioned(major=c_int, minor=c_int)
_Extension = _struct(
    struct_size=c_size_t, kind=c_int, next=c_void_p, metadata=POINTER(_struct(struct_size=c_size_t, version=_Version))
)
_Buffers = _versioned(size=c_int64, types=c_void_p, buffers=POINTER(POINTER(_versioned(dtype=c_int, data=c_void_p))))
_Scalar = _struct(dtype=c_int, value=POINTER(c_int64))
_Attributes = _versioned(size=c_int64, types=c_void_p, names=c_void_p, values=POINTER(POINTER(_Scalar)))
_ErrorArguments = _versioned(message=c_char_p, code=c_int)
_StreamArguments = _versioned(context=c_void_p, stream=c_void_p)
_Api = _versioned(
    version=_Version,
    internal=c_void_p,
    create_error=CFUNCTYPE(c_void_p, POINTER(_ErrorArguments)),
    skipped=c_void_p * 3,
    get_stream=CFUNCTYPE(c_void_p, POINTER(_StreamArguments)),
)
CallFrame = _versioned(
    api=POINTER(_Api), context=c_void_p, stage=c_int, operands=_Buffers, results=_Buffers, attributes=_Attributes
)


def _answers_the_query(frame: Any) -> bool:
    """XLA calls a handler once as it registers it, to ask which version of the interface it speaks."""
    if (
        not frame.extension_start
        or (extension := _Extension.from_address(frame.extension_start)).kind != _METADATA_EXTENSION
    ):
        return False
    own, theirs = extension.metadata.contents.version, frame.api.contents.version
    own.major, own.minor = min(_API_VERSION, (theirs.major, theirs.minor))
    return True


def handler(call: Call, has_stream: bool) -> Any:
    """A C function, which the caller must keep alive. An exception becomes an error of XLA's."""

    def handle(pointer: Any) -> int | None:
        frame = pointer.contents
        if _answers_the_query(frame):
            return None
        api, asked = frame.api.contents, _StreamArguments(sizeof(_StreamArguments), None, frame.context)
        if has_stream and (status := api.get_stream(asked)):
            return int(status)
        addresses = [
            each.buffers[i].contents.data or 0 for each in (frame.operands, frame.results) for i in range(each.size)
        ]
        try:
            call(frame.attributes.values[0].contents.value[0], addresses, asked.stream or 0)
        except BaseException as error:  # ctypes would only print it, and XLA would go on with an unwritten result
            message = f"convsmith: {type(error).__name__}: {error}".encode(errors="replace")
            return int(api.create_error(_ErrorArguments(sizeof(_ErrorArguments), None, message, _INTERNAL_ERROR)))
        return None

    return CFUNCTYPE(c_void_p, POINTER(CallFrame))(handle)
