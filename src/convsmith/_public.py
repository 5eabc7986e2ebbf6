"""The public names, which the package takes from here at the first use of any."""

import convsmith.ndimage as ndimage
from convsmith.engine.engine import Engine, load
from convsmith.errors import CompileError, DeviceError, Error, InvalidProblem, ModelError, Unsupported
from convsmith.execute.report import Report
from convsmith.frontends.compiler import compile
from convsmith.ops.attention import scaled_dot_product_attention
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
from convsmith.ops.gradients import conv2d_input, conv2d_weight, conv_transpose1d, conv_transpose2d
from convsmith.ops.layers import (
    adaptive_avg_pool2d,
    avg_pool2d,
    batch_norm,
    concat,
    group_norm,
    interpolate,
    layer_norm,
    linear,
    max_pool2d,
    pad,
    softmax,
)
from convsmith.ops.reports import explain, tune
from convsmith.runtime.arrays.array import Array
from convsmith.runtime.arrays.symbol import symbol
from convsmith.settings import options

__all__ = [
    "Array",
    "CompileError",
    "DeviceError",
    "Engine",
    "Error",
    "InvalidProblem",
    "ModelError",
    "Report",
    "Unsupported",
    "abs",
    "adaptive_avg_pool2d",
    "avg_pool2d",
    "batch_norm",
    "clip",
    "compile",
    "concat",
    "conv1d",
    "conv2d",
    "conv2d_input",
    "conv2d_weight",
    "conv_transpose1d",
    "conv_transpose2d",
    "elu",
    "exp",
    "explain",
    "gelu",
    "group_norm",
    "hardsigmoid",
    "hardswish",
    "interpolate",
    "layer_norm",
    "leaky_relu",
    "linear",
    "load",
    "max_pool2d",
    "maximum",
    "minimum",
    "mish",
    "ndimage",
    "options",
    "pad",
    "relu",
    "relu6",
    "round",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
    "sqrt",
    "symbol",
    "tanh",
    "tune",
]
