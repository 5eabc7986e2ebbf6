"""The tensor maps through which TMA reads and writes a convolution's arrays, for tma_loaders.cuh."""

from dataclasses import replace

from convsmith.program.tensor_map import SWIZZLES_BYTES, Im2col, TensorMap
from convsmith.spec.conv import GRADIENT, INPUT, OUTPUT, WEIGHT, ConvProblem, FpropProblem, WgradProblem
from convsmith.spec.tensor import TensorSpec

ROW_BYTES = max(SWIZZLES_BYTES)
PATCH_STRIP = 8  # a strip's width, which is one group of wgmma's rows
_SWAPPED = (1, 0, 2, 3)


def obstacle(tensor: TensorSpec, channels: int) -> str | None:
    """Why TMA cannot move this array in groups of `channels`, if that is so."""
    vector = 16 // tensor.dtype.size_bytes
    if tensor.strides[1] != 1:
        return "is not channels-last"
    if channels % vector:
        return f"has {channels} channels to a group, not a multiple of {vector}"
    if tensor.alignment_bytes < 16:
        return "does not start on a 16-byte boundary"
    violation = _image_map(0, tensor, [2 * vector]).violation()
    return violation and f"has strides that TMA cannot follow: {violation}"


def turns_filters(problem: ConvProblem) -> bool:
    """Whether the weight's filters are contiguous, as those of dgrad are if the weight is channels-last."""
    return problem.second.strides[0] == 1 and problem.second.dtype.size_bytes > 1  # nothing can turn bytes


def row_terms(problem: ConvProblem, planar: bool = False) -> int:
    """The terms of a step. Few channels take shorter rows, unless an operand is turned."""
    size = problem.input.dtype.size_bytes
    if planar or turns_filters(problem) or problem.direction == "wgrad":
        return ROW_BYTES // size
    return next((row for row in SWIZZLES_BYTES if row >= problem.c * size), ROW_BYTES) // size


def piece_columns(problem: ConvProblem) -> int:
    """The filters in one box of the result."""
    return min(ROW_BYTES // problem.output.dtype.size_bytes, 64)


def weight_obstacle(problem: FpropProblem) -> str | None:
    if turns_filters(problem):
        return obstacle(problem.weight.permuted(_SWAPPED), problem.k)
    return obstacle(problem.weight, problem.c)


def window_obstacle(problem: ConvProblem) -> str | None:
    """Why the im2col mode cannot load the windows, if that is so."""
    if layout := obstacle(problem.input, problem.c):
        return f"the input {layout}"
    if any((axis.extent + axis.spread - 2) // axis.spread >= 255 for axis in (problem.height, problem.width)):
        return "the filter spans more than 255 pixels"
    return im2col_map(problem, 16).violation()


def plane_obstacle(problem: ConvProblem) -> str | None:
    """Why TMA cannot load runs of pixels from the input's planes, if that is so."""
    planes = problem.input.flattened()
    if planes.dtype.size_bytes == 1:
        return "a planar load cannot turn 8-bit values"
    if problem.taps > 1 or problem.padded or planes.shape[3] != problem.height.outputs * problem.width.outputs:
        return "a planar load needs a 1x1 filter, stride 1 and no padding, and rows with no gaps between them"
    if planes.strides[3] != 1 or planes.alignment_bytes < 16:
        return "a planar load needs contiguous pixels that start on a 16-byte boundary"
    return plane_map(problem).violation()


def patch_sides(problem: ConvProblem, width: int, height: int) -> tuple[int, int]:
    """A rectangle of outputs with its halo."""
    return width + problem.width.extent - 1, height + problem.height.extent - 1


def im2col_map(problem: ConvProblem, pixels: int) -> TensorMap:
    height, width = problem.sweeps
    walk = Im2col(
        lower=(-width.before, -height.before),
        upper=(width.after - width.extent + 1, height.after - height.extent + 1),
        steps=(width.stride, height.stride),
    )
    return _factor(problem, _image_map(INPUT, problem.input, [row_terms(problem), pixels], walk))


def patch_map(problem: ConvProblem, width: int, height: int) -> TensorMap:
    box = [row_terms(problem), *patch_sides(problem, width, height)]
    return _factor(problem, _image_map(INPUT, problem.input, box))


def plane_map(problem: ConvProblem) -> TensorMap:
    planes = problem.input.flattened()
    axes = [(planes.shape[axis], planes.strides[axis]) for axis in (3, 1, 0)]
    return _factor(problem, TensorMap.of(INPUT, planes.dtype.size_bytes, axes, [row_terms(problem, planar=True)] * 2))


def filter_map(problem: FpropProblem, filters: int, terms: int) -> TensorMap:
    if turns_filters(problem):
        return _factor(problem, _image_map(WEIGHT, problem.weight.permuted(_SWAPPED), [terms, 1, 1, terms]))
    return _factor(problem, _image_map(WEIGHT, problem.weight, [terms, 1, 1, filters]))


def gradient_map(problem: WgradProblem, pixels: int) -> TensorMap:
    """For wgrad. The im2col mode runs on across rows and images, whatever their strides."""
    walk = Im2col((0, 0), (0, 0), (1, 1))
    return _factor(problem, _image_map(GRADIENT, problem.gradient, [row_terms(problem), pixels], walk))


def result_map(problem: ConvProblem, pixels: int, strips: bool, buffer: int = OUTPUT) -> TensorMap:
    """Of the result, or of an operand that is shaped like it."""
    result, columns = problem.tensors[buffer], piece_columns(problem)
    if strips:
        return _image_map(buffer, result, [columns, PATCH_STRIP, pixels // PATCH_STRIP])
    axes = [(result.shape[1], 1), (problem.pixels, result.pixel_stride or 0)]
    return TensorMap.of(buffer, result.dtype.size_bytes, axes, [columns, pixels])


def _factor(problem: ConvProblem, recipe: TensorMap) -> TensorMap:
    """wgmma would cut float32 short, which biases every sum; TMA can round it on the way."""
    return replace(recipe, rounds_to_tf32=problem.precision == "tf32")


def _image_map(buffer: int, tensor: TensorSpec, box: list[int], im2col: Im2col | None = None) -> TensorMap:
    axes = [(tensor.shape[axis], tensor.strides[axis]) for axis in (1, 3, 2, 0)]
    return TensorMap.of(buffer, tensor.dtype.size_bytes, axes, box, im2col)
