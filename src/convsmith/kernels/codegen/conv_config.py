"""The members of Config and Params that every convolution kernel has. core/conv_coords.cuh describes them.

What repeats is a constant: channels, filter, stride, types, alignment and the epilogue's shape. The batch, the
image's sides, padding and strides are parameters, so that a new image size can reuse a binary.
"""

from collections.abc import Mapping
from typing import Any

from convsmith.kernels.codegen.source import Code, Constants, assemble
from convsmith.kernels.epilogue import epilogue
from convsmith.program import parameters as fields
from convsmith.program.launch import KernelSpec
from convsmith.program.parameters import Field, ParameterBlock
from convsmith.spec.conv import INPUT, SECOND, Axis, ConvProblem, FpropProblem
from convsmith.spec.sizes import largest
from convsmith.spec.tensor import TensorSpec

MAX_GRID_X = 2**31 - 1
# Counts stay well below 2^31, so that rounding one up to a tile, or reflecting it, cannot overflow.
NARROW_COUNT_LIMIT = 2**30


def pixel_operands(problem: ConvProblem) -> list[int]:
    return [index for index, operand in enumerate(problem.operands) if epilogue.varies_by_pixel(operand)]


def needs_wide_counts(problem: ConvProblem) -> bool:
    sides = (length for axis in problem.axes for length in (axis.padded, axis.size, axis.stride))
    return max(map(largest, (problem.pixels, *sides))) >= NARROW_COUNT_LIMIT


def _addressed(axis: Axis) -> int:
    """How many inputs a kernel may form addresses for. A phase's windows may begin later than the sub-convolution's."""
    sub_conv = axis.sub_conv
    return abs(sub_conv.before) + sub_conv.size + abs(sub_conv.after) + (axis.extent if axis.input_dilation > 1 else 0)


def needs_wide_offsets(problem: ConvProblem) -> bool:
    """Addresses are also formed, though not read, for the padding."""
    n, c = problem.input.shape[:2]
    padded_shape = (n, c, *map(_addressed, problem.axes))
    padded = TensorSpec(padded_shape, problem.input.strides, problem.input.dtype)
    return any(tensor.needs_wide_offsets for tensor in (padded, *problem.tensors))


def has_fill(problem: ConvProblem) -> bool:
    """Whether the padding is a byte other than zero."""
    return bool(problem.padding_value) and problem.padded and problem.padding_mode == "zeros"


def has_even_result(problem: ConvProblem) -> bool:
    return not problem.phased and problem.epilogue_spec.has_even_pixels


def kernel_name(family: str, problem: ConvProblem, precision: str, tile: str) -> str:
    arithmetic = {"full": problem.input.dtype.cuda_name, "half": "f16_half"}.get(precision, precision)
    return f"{family}_{problem.direction}_{arithmetic}_{tile}"


def kernel(
    problem: ConvProblem,
    *,
    name: str,
    header: str,
    constants: Constants,
    parameters: Mapping[str, Field],
    threads: int,
    blocks_per_sm: int = 1,
    wrappers: str = "",
    functors: str = "",
    types: Mapping[str, str] | None = None,
    **launch: Any,
) -> KernelSpec:
    """A launch whose Config and Params hold the problem's entries and the given ones, which take precedence."""
    block = ParameterBlock.of({**_parameters(problem), **parameters})
    source = assemble(
        name=name,
        header=header,
        types={**_types(problem), **(types or {})},
        constants={**_constants(problem), **constants},
        parameters=block,
        threads=threads,
        blocks_per_sm=blocks_per_sm,
        epilogue=epilogue.functor(problem.epilogue_spec, problem.k) + functors,
        wrappers=wrappers,
    )
    return KernelSpec(name=name, source=source, parameters=block, threads=threads, **launch)


def _phase_type(axis: Axis) -> str:
    arguments = (
        axis.input_dilation,
        axis.dilation,
        axis.taps,
        axis.before % axis.input_dilation,
        axis.tap_inverse,
        axis.phases,
    )
    return f"AxisPhase<{', '.join(map(str, arguments))}>"


def _types(problem: ConvProblem) -> dict[str, str]:
    return {
        "PhaseD": _phase_type(problem.depth),
        "PhaseH": _phase_type(problem.height),
        "PhaseW": _phase_type(problem.width),
        "Element": problem.input.dtype.cuda_name,
        "Weight": problem.second.dtype.cuda_name,
        **epilogue.types(problem.epilogue_spec),
        "Count": "i64" if needs_wide_counts(problem) else "int",
        "Offset": "i64" if needs_wide_offsets(problem) else "int",
    }


def _constants(problem: ConvProblem) -> Constants:
    depth, (height, width) = problem.depth.sub_conv, problem.sub_convs[-2:]
    return {
        "WGRAD": problem.direction == "wgrad",
        "PHASED": problem.phased,
        "EQUAL_PHASES": not any(axis.outputs % axis.input_dilation for axis in problem.axes),
        "GROUPS": problem.groups,
        "GROUPS_ALONG_CHANNELS": isinstance(problem, FpropProblem) and problem.groups_along_channels,
        "C": problem.c,
        "T": depth.taps,
        "R": height.taps,
        "S": width.taps,
        "STRIDE_D": depth.stride,
        "STRIDE_H": height.stride,
        "STRIDE_W": width.stride,
        "DILATION_D": depth.dilation,
        "DILATION_H": height.dilation,
        "DILATION_W": width.dilation,
        "PADDED": problem.padded,
        "PADDING": Code(f"Padding::{problem.padding_mode}"),
        "HAS_FILL": has_fill(problem),
        "FLIP": problem.flip,
        **epilogue.constants(problem.epilogue_spec, problem.k, has_even_result(problem)),
        "RANK": len(problem.axes),
        **({"Y_PIXEL_VECTOR": 1} if problem.phased else {}),
    }


def _parameters(problem: ConvProblem) -> dict[str, Field]:
    depth, (height, width) = problem.depth.sub_conv, problem.sub_convs[-2:]
    counts = {
        "pixels": problem.pixels,
        "n": problem.input.shape[0],
        "h": height.size,
        "w": width.size,
        "pad_top": height.before,
        "pad_left": width.before,
    }
    if problem.phased:
        counts |= {"result_h": problem.height.outputs, "result_w": problem.width.outputs}
    if problem.has_depth:
        counts |= {"d": depth.size, "pad_front": depth.before}
        counts |= {"result_d": problem.depth.outputs} if problem.phased else {}
    if has_fill(problem):
        counts["fill"] = problem.padding_value
    wide = needs_wide_counts(problem)
    return {
        "x": fields.view(INPUT, problem.input.strides),
        "f": fields.view(SECOND, problem.second.strides),
        **epilogue.parameters(problem.epilogue_spec, has_even_result(problem)),
        "p": fields.divisor(height.outputs),
        "q": fields.divisor(width.outputs),
        **({"z": fields.divisor(depth.outputs)} if problem.has_depth else {}),
        **{name: fields.integer(count, wide) for name, count in counts.items()},
    }
