"""convsmith generates, compiles, tunes and runs convolution kernels on NVIDIA GPUs."""

from convsmith import ndimage
from convsmith.errors import CompileError, DeviceError, Error, InvalidProblem, ModelError, Unsupported
from convsmith.execute.report import Report
from convsmith.ops.conv import conv1d, conv2d
from convsmith.ops.functions import (
    abs,
    clip,
    elu,
    exp,
    gelu,
    hardsigmoid,
    hardswish,
    leaky_relu,
    maximum,
    minimum,
    mish,
    relu,
    relu6,
    round,
    sigmoid,
    silu,
    sqrt,
    tanh,
)
from convsmith.ops.reports import explain, tune
from convsmith.runtime.arrays.array import Array
from convsmith.runtime.arrays.symbol import symbol
from convsmith.settings import options

__version__ = "0.1.0"

__all__ = [
    "Array",
    "CompileError",
    "DeviceError",
    "Error",
    "InvalidProblem",
    "ModelError",
    "Report",
    "Unsupported",
    "abs",
    "clip",
    "conv1d",
    "conv2d",
    "elu",
    "exp",
    "explain",
    "gelu",
    "hardsigmoid",
    "hardswish",
    "leaky_relu",
    "maximum",
    "minimum",
    "mish",
    "ndimage",
    "options",
    "relu",
    "relu6",
    "round",
    "sigmoid",
    "silu",
    "sqrt",
    "symbol",
    "tanh",
    "tune",
]
