"""The tensor maps through which TMA loads and stores a convolution's arrays. load.cuh uses them."""

from dataclasses import replace

from convsmith.program.tensor_map import IM2COL_BITS, SWIZZLES_BYTES, Im2col, TensorMap
from convsmith.spec.conv import GRADIENT, INPUT, NO_AXIS, OUTPUT, WEIGHT, ConvProblem, FpropProblem, WgradProblem
from convsmith.spec.sizes import ceil_div, gcd, is_open, round_up
from convsmith.spec.tensor import TensorSpec, channels_last

ROW_BYTES = max(SWIZZLES_BYTES)
PATCH_STRIP = 8  # a strip's width, which is one group of wgmma's rows


def why_unsupported(tensor: TensorSpec, channels: int) -> str | None:
    """Why TMA cannot move this array in groups of `channels`, if that is so."""
    vector = 16 // tensor.dtype.size_bytes
    if tensor.strides[1] != 1:
        return "is not channels-last"
    if channels % vector:
        return f"has {channels} channels to a group, not a multiple of {vector}"
    if tensor.alignment_bytes < 16:
        return "does not start on a 16-byte boundary"
    why_unsupported = _image_map(0, tensor, [2 * vector]).why_unsupported()
    return why_unsupported and f"has strides that TMA cannot follow: {why_unsupported}"


def has_transposed_filters(problem: ConvProblem) -> bool:
    """Whether the weight's filters are contiguous, as those of dgrad are if the weight is channels-last."""
    return problem.second.strides[0] == 1 and problem.second.dtype.size_bytes > 1  # wgmma cannot transpose bytes


def tile_k(problem: ConvProblem, planar: bool = False) -> int:
    """The elements in a row of a stage. Few channels take shorter rows, unless an operand must be square boxes."""
    size = problem.input.dtype.size_bytes
    if planar or has_transposed_filters(problem) or problem.direction == "wgrad":
        return ROW_BYTES // size
    return next((row for row in SWIZZLES_BYTES if row >= problem.c * size), ROW_BYTES) // size


def subtile_columns(problem: ConvProblem) -> int:
    """The filters in one box of the result."""
    return min(ROW_BYTES // problem.output.dtype.size_bytes, 64)


def why_weight_unsupported(problem: FpropProblem) -> str | None:
    if has_transposed_filters(problem):
        return why_unsupported(problem.weight.transposed(), problem.k)
    return why_unsupported(problem.weight, problem.c)


def why_im2col_unsupported(problem: ConvProblem) -> str | None:
    """Why the im2col mode cannot load the windows, if that is so."""
    if layout := why_unsupported(problem.input, problem.c):
        return f"the input {layout}"
    if problem.folds_border and problem.input.dtype.size_bytes == 4:
        return f"in float32, the im2col load pads with zeros only, not by {problem.padding_mode!r}"
    most = 2 ** IM2COL_BITS[len(problem.axes)] - 1
    if any((axis.extent + axis.input_dilation - 2) // axis.input_dilation >= most for axis in problem.axes):
        return f"the filter spans more than {most} pixels"
    return im2col_map(problem, 16).why_unsupported()


def why_patch_unsupported(problem: ConvProblem, load: str = "patch") -> str | None:
    """Why the windows cannot be read from a patch, or from one of its 1-D forms, if that is so."""
    is_row = load != "patch"
    if is_row and problem.axes[:-1] != (NO_AXIS,):
        return f"the {load} load takes 1-D layers"
    if (
        layout := _why_planes_unsupported(problem)
        if load == "planar_row"
        else why_unsupported(problem.input, problem.c)
    ):
        return f"the input {layout}"
    if load == "planar_row" and is_open(problem.width.before):
        return "the planar_row load needs padding of a fixed width"
    if problem.phased or problem.height.stride > 1 or problem.width.stride > 1:
        return "a patch needs stride 1"
    if not is_row and max(patch_sides(problem, PATCH_STRIP, 2)) > 256:
        return "a patch would be over 256 pixels long"
    # The widest padding all of whose pixels are copies of one that is in the same window. See sm90/border.cuh.
    for axis in problem.axes[-2:] if problem.folds_border else ():
        widest = {"replicate": axis.extent - 1, "reflect": (axis.extent - 1) // 2}.get(problem.padding_mode, 0)
        if max(axis.before, axis.after) > widest:
            return f"a patch lacks the pixels that this {problem.padding_mode!r} padding copies"
    return None


def why_planar_unsupported(problem: ConvProblem) -> str | None:
    """Why a 1x1 filter cannot read runs of pixels from the input's planes, if that is so."""
    if problem.has_depth:
        return "a planar load takes no depth"
    pixels = problem.input.flattened().shape[3]
    if problem.taps > 1 or problem.padded or pixels != problem.height.outputs * problem.width.outputs:
        return "a planar load needs a 1x1 filter, stride 1 and no padding, and rows with no gaps between them"
    return (layout := _why_planes_unsupported(problem)) and f"the input {layout}"


def _why_planes_unsupported(problem: ConvProblem) -> str | None:
    planes = problem.input.flattened()
    if (size := planes.dtype.size_bytes) == 1:
        return "has 8-bit values, which a planar load cannot transpose"
    if planes.strides[3] != 1 or gcd(planes.alignment_bytes, *(size * each for each in planes.strides[:2])) % 16:
        return "must have planes of contiguous pixels that start on a 16-byte boundary"
    reason = plane_map(problem, ROW_BYTES // size).why_unsupported()
    return reason and f"has strides that TMA cannot follow: {reason}"


def patch_sides(problem: ConvProblem, width: int, height: int) -> tuple[int, int]:
    """A rectangle of outputs with its halo."""
    return width + problem.width.extent - 1, height + problem.height.extent - 1


def im2col_map(problem: ConvProblem, pixels: int, buffer: int = INPUT) -> TensorMap:
    axes = problem.sub_convs[::-1]
    walk = Im2col(
        lower=tuple(-axis.before for axis in axes),
        upper=tuple(axis.after - axis.extent + 1 for axis in axes),
        steps=tuple(axis.stride for axis in axes),
    )
    return _factor(problem, _image_map(buffer, problem.input, [tile_k(problem), pixels], walk))


def patch_map(problem: ConvProblem, width: int, height: int, buffer: int = INPUT) -> TensorMap:
    box = [tile_k(problem), *patch_sides(problem, width, height)]
    return _factor(problem, _image_map(buffer, problem.input, box))


def row_lead(problem: ConvProblem, load: str) -> int:
    """The pixels that a row loads before its first window. A box starts on a 16-byte boundary of its innermost axis."""
    return -problem.width.before % (16 // problem.input.dtype.size_bytes) if load == "planar_row" else 0


def row_boxes(problem: ConvProblem, pixels: int, load: str = "row") -> tuple[int, int]:
    """The boxes that so many pixels of a row take with their halo, and the pixels in each. See RowPixels."""
    columns = row_lead(problem, load) + pixels + problem.width.extent - 1
    if load == "planar_row":
        return ceil_div(columns, side := ROW_BYTES // problem.input.dtype.size_bytes), side
    return (count := ceil_div(columns, 256)), round_up(ceil_div(columns, count), 8)


def row_map(problem: ConvProblem, pixels: int) -> TensorMap:
    return _factor(problem, _image_map(INPUT, problem.input, [tile_k(problem), row_boxes(problem, pixels)[1]]))


def plane_map(problem: ConvProblem, channels: int) -> TensorMap:
    planes, size = problem.input.flattened(), problem.input.dtype.size_bytes
    axes = [(planes.shape[axis], planes.strides[axis]) for axis in (3, 1, 0)]
    return _factor(problem, TensorMap.of(INPUT, size, axes, [ROW_BYTES // size, channels]))


def filter_map(problem: FpropProblem, filters: int, terms: int) -> TensorMap:
    one_tap = [1] * len(problem.axes)
    if has_transposed_filters(problem):
        return _factor(problem, _image_map(WEIGHT, problem.weight.transposed(), [terms, *one_tap, terms]))
    return _factor(problem, _image_map(WEIGHT, problem.weight, [terms, *one_tap, filters]))


def gradient_map(problem: WgradProblem, pixels: int) -> TensorMap:
    """For wgrad. The im2col mode runs on across rows and images, whatever their strides."""
    walk = Im2col(*((each,) * len(problem.axes) for each in (0, 0, 1)))
    return _factor(problem, _image_map(GRADIENT, problem.gradient, [tile_k(problem), pixels], walk))


def result_map(problem: ConvProblem, pixels: int, load: str, buffer: int = OUTPUT) -> TensorMap:
    """The map of the result, or of an epilogue operand that is shaped like it."""
    result, columns = problem.tensors[buffer], subtile_columns(problem)
    if load != "im2col":
        across = PATCH_STRIP if load == "patch" else pixels
        return _image_map(buffer, result, [columns, across, pixels // across])
    axes = [(result.shape[1], 1), (problem.pixels, result.pixel_stride or 0), *[(1, 0)] * len(problem.axes)]
    return TensorMap.of(buffer, result.dtype.size_bytes, axes, [columns, pixels])


def _factor(problem: ConvProblem, recipe: TensorMap) -> TensorMap:
    """wgmma would truncate float32 to TF32, which biases the result. TMA can round it as it loads."""
    return replace(recipe, rounds_to_tf32=problem.precision == "tf32")


def _image_map(buffer: int, tensor: TensorSpec, box: list[int], im2col: Im2col | None = None) -> TensorMap:
    axes = [(tensor.shape[axis], tensor.strides[axis]) for axis in reversed(channels_last(len(tensor.shape)))]
    return TensorMap.of(buffer, tensor.dtype.size_bytes, axes, box, im2col)
