"""The host side of depthwise.cuh."""

from convsmith.kernels.codegen.conv_config import needs_wide_offsets, pixel_operands
from convsmith.kernels.epilogue.cost import instructions
from convsmith.program import parameters as fields
from convsmith.program.parameters import Field
from convsmith.spec.conv import INPUT, Axis, FpropProblem
from convsmith.spec.sizes import is_open
from convsmith.spec.tensor import WIDEST_ACCESS_BYTES, TensorSpec

_WIDEST_ROW, _MOST_TAPS = 32, 9  # a thread holds a row of outputs, and a row of the filter


def why_unsupported(layer: FpropProblem) -> str | None:
    source = layer.input
    if layer.has_depth or layer.transposed or layer.folds_border or pixel_operands(layer) or not layer.fixed_weight:
        return "its depthwise layer must be plain, with two axes, zero padding, a constant weight and no residual"
    if any(is_open(axis.size) for axis in layer.axes) or needs_wide_offsets(layer):
        return "it holds the depthwise layer's input in shared memory, so its size must be small and fixed"
    if layer.width.outputs > _WIDEST_ROW or layer.width.taps > _MOST_TAPS:
        return f"a row of its depthwise layer has at most {_WIDEST_ROW} outputs and {_MOST_TAPS} taps"
    if layer.weight.canonical() != TensorSpec.dense(layer.weight.shape, source.dtype).canonical():
        return "the depthwise layer's weight must be dense and aligned"
    is_even = source.flattened().shape[2] == 1 and source.dtype is layer.output.dtype
    is_aligned = source.vector_width(1, source.shape[1]) * source.dtype.size_bytes == WIDEST_ACCESS_BYTES
    return None if is_even and is_aligned else "the input must be like the image, with aligned pixels that lie evenly"


def words(layer: FpropProblem, channels: int) -> dict[str, int]:
    """Gives the sizes of the layer's arrays in shared memory, for a block with so many channels."""
    height, width = layer.axes
    pixels = {"SOURCE": height.size * width.size, "IMAGE": height.outputs * width.outputs, "TAPS": layer.taps}
    return {name: count * channels // 2 for name, count in pixels.items()}


def registers(layer: FpropProblem) -> int:
    return 2 * (layer.width.outputs + 2 * layer.width.taps + len(layer.operands))


def _products(axis: Axis) -> int:
    """Counts the pairs of an output and a tap that meet the input, and not the padding."""
    inputs = (q * axis.stride + s * axis.dilation - axis.before for q in range(axis.outputs) for s in range(axis.taps))
    return sum(0 <= each < axis.size for each in inputs)


def instructions_for_each_row(layer: FpropProblem) -> float:
    """Counts what a thread issues for its two channels. It loads and converts each input and tap that it uses."""
    height, width = layer.axes
    adding = 2 * _products(width) + 3 * width.size + 4 * width.taps
    return adding * _products(height) / height.outputs + 2 * width.outputs * (instructions(layer.epilogue) + 1)


def cuda_type(layer: FpropProblem) -> str:
    """Spells the layer's DepthwiseShape in C++."""
    axes = (f"DepthwiseAxis<{a.size}, {a.outputs}, {a.taps}, {a.stride}, {a.dilation}, {a.before}>" for a in layer.axes)
    return f"DepthwiseShape<{', '.join(axes)}>"


def parameters(layer: FpropProblem, weight_index: int) -> dict[str, Field]:
    return {
        "source": fields.view(INPUT, layer.input.flattened().strides),
        "depthwise_weight": fields.view(weight_index, layer.weight.strides),
        "depthwise_operands": fields.views(weight_index + 1, [operand.strides for operand in layer.operands]),
    }
