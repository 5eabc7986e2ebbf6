"""What every convolution kernel is told about its problem.

What repeats is a constant: channels, filter, stride, types, alignment and the epilogue's shape. Batch, height, width,
padding and strides are parameters, so that a new image size can reuse a binary.
"""

from collections.abc import Mapping
from typing import Any

from convsmith.kernels import parameters as fields
from convsmith.kernels.parameters import Field, ParameterBlock
from convsmith.kernels.plan import KernelSpec
from convsmith.kernels.source import Code, Constants, assemble, statements
from convsmith.spec.dtype import DType
from convsmith.spec.epilogue import Epilogue, Step
from convsmith.spec.problem import FIRST_OPERAND, INPUT, OUTPUT, WEIGHT, Axis, ConvProblem
from convsmith.spec.tensor import TensorSpec

MAX_GRID_X = 2**31 - 1
# Counts stay well below 2^31, so that rounding one up to a tile, or reflecting it, cannot overflow.
_NARROW_COUNT_LIMIT = 2**30


def varies_by_pixel(operand: TensorSpec) -> bool:
    return any(operand.strides[axis] for axis in (0, 2, 3))


def pixel_operands(problem: ConvProblem) -> list[int]:
    return [index for index, operand in enumerate(problem.operands) if varies_by_pixel(operand)]


def pixel_vector(tensor: TensorSpec) -> int:
    """How many pixels of a row one aligned access can move, with none left over."""
    return tensor.vector_width(3, tensor.shape[3])


def needs_wide_counts(problem: ConvProblem) -> bool:
    sides = (length for axis in (problem.height, problem.width) for length in (axis.padded, axis.size, axis.stride))
    return max(problem.pixels, *sides) >= _NARROW_COUNT_LIMIT


def _addressed(axis: Axis) -> int:
    """How many inputs a kernel may form addresses for. A phase's windows may begin later than the sweep's."""
    sweep = axis.sweep
    return abs(sweep.before) + sweep.size + abs(sweep.after) + (axis.spread > 1) * axis.extent


def needs_wide_offsets(problem: ConvProblem) -> bool:
    """Addresses are also formed, though not read, for the padding."""
    n, c = problem.input.shape[:2]
    padded_shape = (n, c, *map(_addressed, (problem.height, problem.width)))
    padded = TensorSpec(padded_shape, problem.input.strides, problem.input.dtype)
    return any(high - low >= 2**31 for low, high in (tensor.reach for tensor in (padded, *problem.tensors)))


def has_fill(problem: ConvProblem) -> bool:
    """Whether the padding is a byte other than zero."""
    return bool(problem.padding_value) and problem.padded and problem.padding_mode == "zeros"


def has_even_result(problem: ConvProblem) -> bool:
    return not problem.phased and all(tensor.pixel_stride is not None for tensor in problem.tensors[OUTPUT:])


def result_strides(problem: ConvProblem, tensor: TensorSpec) -> tuple[int, ...]:
    """With EVEN_RESULT a kernel steps through all the pixels along the width, even if that has length one."""
    return (*tensor.strides[:3], tensor.pixel_stride or 0) if has_even_result(problem) else tensor.strides


def kernel_name(family: str, problem: ConvProblem, precision: str, tile: str) -> str:
    arithmetic = {"full": problem.input.dtype.cuda_name, "half": "f16_half"}.get(precision, precision)
    return f"{family}_{problem.direction}_{arithmetic}_{tile}"


def kernel(
    problem: ConvProblem,
    *,
    name: str,
    entry: str,
    constants: Constants,
    parameters: Mapping[str, Field],
    threads: int,
    blocks_per_sm: int = 1,
    wrappers: str = "",
    types: Mapping[str, str] | None = None,
    **launch: Any,
) -> KernelSpec:
    """A launch whose Config and Params hold the problem's entries and the given ones, which take precedence."""
    block = ParameterBlock.of({**_parameters(problem), **parameters})
    source = assemble(
        name=name,
        entry=entry,
        types={**_types(problem), **(types or {})},
        constants={**_constants(problem), **constants},
        parameters=block,
        threads=threads,
        blocks_per_sm=blocks_per_sm,
        epilogue=_epilogue_functor(problem),
        wrappers=wrappers,
    )
    return KernelSpec(name=name, source=source, parameters=block, threads=threads, **launch)


def _phase_type(axis: Axis) -> str:
    arguments = (axis.spread, axis.dilation, axis.taps, axis.before % axis.spread, axis.tap_inverse, axis.phases)
    return f"AxisPhase<{', '.join(map(str, arguments))}>"


def _types(problem: ConvProblem) -> dict[str, str]:
    return {
        "Down": _phase_type(problem.height),
        "Across": _phase_type(problem.width),
        "Element": problem.input.dtype.cuda_name,
        "Weight": problem.weight.dtype.cuda_name,
        "Real": problem.real_type.cuda_name,
        "Sum": problem.sum_type.cuda_name,
        "Result": problem.output.dtype.cuda_name,
        "Count": "i64" if needs_wide_counts(problem) else "int",
        "Offset": "i64" if needs_wide_offsets(problem) else "int",
    }


def _constants(problem: ConvProblem) -> Constants:
    height, width = problem.sweeps
    return {
        "WGRAD": problem.direction == "wgrad",
        "PHASED": problem.phased,
        "WHOLE_PHASES": not any(axis.outputs % axis.spread for axis in (problem.height, problem.width)),
        "GROUPS": problem.groups,
        "GROUPS_ALONG_CHANNELS": problem.groups_along_channels,
        "C": problem.c,
        "K": problem.k,
        "R": height.taps,
        "S": width.taps,
        "STRIDE_H": height.stride,
        "STRIDE_W": width.stride,
        "DILATION_H": height.dilation,
        "DILATION_W": width.dilation,
        "PADDED": problem.padded,
        "PADDING": Code(f"Padding::{problem.padding_mode}"),
        "HAS_FILL": has_fill(problem),
        "FLIP": problem.flip,
        "SATURATES": problem.saturates,
        "EVEN_RESULT": has_even_result(problem),
        "Y_VECTOR": problem.output.vector_width(1, problem.k),
        "Y_BY_PIXEL": problem.output.is_planar,
        "Y_PIXEL_VECTOR": 1 if problem.phased else pixel_vector(problem.output.flattened()),
    }


def _parameters(problem: ConvProblem) -> dict[str, Field]:
    height, width = problem.sweeps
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
    if has_fill(problem):
        counts["fill"] = problem.padding_value
    wide = needs_wide_counts(problem)
    return {
        "x": fields.view(INPUT, problem.input.strides),
        "f": fields.view(WEIGHT, problem.weight.strides),
        "y": fields.view(OUTPUT, result_strides(problem, problem.output)),
        "operands": fields.views(FIRST_OPERAND, [result_strides(problem, operand) for operand in problem.operands]),
        "numbers": fields.numbers(problem.epilogue.number_count, problem.real_type),
        "p": fields.divisor(height.outputs),
        "q": fields.divisor(width.outputs),
        **{name: fields.integer(count, wide) for name, count in counts.items()},
    }


def operand_type(problem: ConvProblem, index: int) -> str:
    """The Operand of output.cuh."""
    operand = problem.operands[index]
    flags = (varies_by_pixel(operand), problem.takes_whole(operand))
    arguments = (index, operand.dtype.cuda_name, operand.vector_width(1, problem.k), *flags)
    return f"Operand<{', '.join(map(str, arguments)).lower()}>"


def _stored_step(problem: ConvProblem) -> tuple[tuple[Step, ...], int]:
    """The epilogue's steps, and the one to store.

    ptxas 13.0 folds a ReLU into the conversion to uint8, and an H100 rejects that instruction as illegal. A last ReLU
    is left to the saturation, and any other is kept apart by an addition of zero.
    """
    steps, last = problem.epilogue.steps, len(problem.epilogue.steps) - 1
    if problem.output.dtype is DType.uint8 and problem.saturates:
        while steps[last].name == "relu":
            (last,) = steps[last].inputs
        if last not in problem.whole_steps and any(step.name in ("relu", "relu6") for step in steps[: last + 1]):
            return (*steps, Step("plus_zero", (last,))), len(steps)
    return steps, last


def _epilogue_functor(problem: ConvProblem) -> str:
    count, (steps, last), whole = len(problem.operands), _stored_step(problem), problem.whole_steps
    visits = "".join(f"    visit({operand_type(problem, index)}{{}});\n" for index in range(count))
    return f"""struct Epilogue {{
  using Real = Config::Real;
  using Value = {"i32" if last in whole else "Real"};
  static constexpr int OPERANDS = {count};

  template <class Visit>
  static DEVICE void each_operand([[maybe_unused]] Visit visit) {{
{visits}  }}

  static DEVICE Value apply(Config::Sum sum, const Operands<Real, OPERANDS>& operands, const Real* numbers) {{
{statements(Epilogue(steps), last, whole, "operands.reals")}  }}
}};

"""
