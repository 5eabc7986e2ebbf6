"""convsmith_runtime.h, for ctypes."""

import ctypes
import subprocess
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_void_p
from enum import IntEnum

from convsmith.cli.app import app

Status = IntEnum("Status", "OK BAD_ARGUMENT BAD_FILE WRONG_GPU OUT_OF_MEMORY DRIVER_ERROR", start=0)


class Failure(Exception):
    """Its text is the status's name, and then the message."""


class Tensor(ctypes.Structure):
    _fields_ = (
        *((name, c_char_p) for name in ("name", "type")),
        *((name, c_int) for name in ("element_bytes", "alignment_bytes", "rank")),
        *((name, c_int64 * 12) for name in ("sizes", "strides")),
        ("size_bytes", c_int64),
    )

    @property
    def shape(self):
        return tuple(self.sizes[: self.rank])


class Shape(ctypes.Structure):
    _fields_ = (("rank", c_int), ("sizes", POINTER(c_int64)), ("strides", POINTER(c_int64)))


def build(folder, *flags):
    """Writes the runtime as a user would, and makes a shared library of it."""
    app(["runtime", "-o", str(folder)], standalone_mode=False)
    strict = ["-std=c++17", "-Wall", "-Wextra", "-pedantic", "-Werror", "-shared", "-fPIC"]
    subprocess.run(
        ["g++", *strict, *flags, "convsmith_runtime.cpp", "-ldl", "-o", "libruntime.so"], cwd=folder, check=True
    )
    return folder / "libruntime.so"


def _array(kind, values):
    return None if values is None else (kind * len(values))(*values)


class Runtime:
    """Its methods have the C functions' names, return their results, and raise their failures."""

    def __init__(self, path):
        self.library = ctypes.CDLL(str(path))
        self.library.convsmith_last_error.restype = c_char_p

    def call(self, name, *arguments):
        if status := getattr(self.library, f"convsmith_{name}")(*arguments):
            raise Failure(f"{Status(status).name}: {self.library.convsmith_last_error().decode(errors='replace')}")

    def load(self, path, gpu=0):
        self.call("load", bytes(path), gpu, byref(engine := c_void_p()))
        return engine

    def create_context(self, engine):
        self.call("create_context", engine, byref(context := c_void_p()))
        return context

    def set_shapes(self, context, *shapes, strides=None):
        each = [Shape(len(shape), _array(c_int64, shape), _array(c_int64, strides)) for shape in shapes]
        self.call("set_shapes", context, _array(Shape, each))

    def get(self, context, kind, index=0):
        self.call(f"get_{kind}", context, index, byref(tensor := Tensor()))
        return tensor

    def run(self, context, inputs, outputs, stream):
        self.call("run", context, _array(c_void_p, inputs), _array(c_void_p, outputs), c_void_p(stream))

    def destroy(self, engine, *contexts):
        """The engine goes first, which the interface allows."""
        self.library.convsmith_destroy_engine(engine)
        for context in contexts:
            self.library.convsmith_destroy_context(context)
