"""How a launch covers arrays of any rank and strides: the host side of strided.cuh."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from convsmith.errors import Unsupported
from convsmith.kernels import parameters as fields
from convsmith.kernels import prefetch
from convsmith.kernels.conv import MAX_GRID_X
from convsmith.kernels.parameters import MAX_BLOCK_BYTES, Field, ParameterBlock
from convsmith.kernels.plan import KernelSpec, Plan
from convsmith.kernels.source import Constants, assemble, statements
from convsmith.spec.dtype import DType
from convsmith.spec.functions import FUNCTIONS, TOTALS
from convsmith.spec.strided import FIRST_SOURCE, RESULT, ProgramProblem
from convsmith.spec.target import Target
from convsmith.spec.tensor import WIDEST_ACCESS_BYTES, TensorSpec

_LONGEST_RUN = 8


class Dimension(NamedTuple):
    size: int
    strides: tuple[int, ...]  # of each array

    def cut(self, inner: int) -> tuple["Dimension", "Dimension"]:
        """Into pieces of `inner` points, and the steps from piece to piece."""
        return Dimension(inner, self.strides), Dimension(self.size // inner, tuple(s * inner for s in self.strides))


def dimensions(
    shape: Sequence[int], strides: Sequence[Sequence[int]], axes: Iterable[int], leader: int
) -> list[Dimension]:
    """These axes, the `leader` array's innermost first, joined where every array allows it. Never empty."""
    given = [Dimension(shape[axis], tuple(each[axis] for each in strides)) for axis in axes if shape[axis] > 1]
    joined: list[Dimension] = []
    for outer in sorted(given, key=lambda dimension: abs(dimension.strides[leader]) or math.inf):
        if joined and outer.strides == tuple(joined[-1].size * stride for stride in joined[-1].strides):
            joined[-1] = joined[-1]._replace(size=joined[-1].size * outer.size)
        else:
            joined.append(outer)
    return joined or [Dimension(1, (0,) * len(strides))]


def run_along(dimension: Dimension, *dtypes: DType) -> int:
    """How many neighbours a thread takes: an access's worth of the narrowest of these types, with none left over."""
    return math.gcd(dimension.size, _LONGEST_RUN, WIDEST_ACCESS_BYTES // min(dtype.size_bytes for dtype in dtypes))


def access_width(index: int, array: TensorSpec, run: Dimension, others: Iterable[Dimension]) -> int:
    """How many elements of a run one access moves; 0 if they are all the same one."""
    if run.strides[index] != 1:
        return int(run.strides[index] != 0)
    aligned = max(array.alignment_bytes // array.dtype.size_bytes, 1)
    return math.gcd(aligned, run.size, *(other.strides[index] for other in others if other.size > 1))


def accessor(index: int, array: TensorSpec, width: int, turned: bool = False) -> str:
    return f"Array<{index}, {array.dtype.cuda_name}, {width}, {str(turned).lower()}>"


def functor(problem: ProgramProblem, accessors: Sequence[str]) -> str:
    """A stage for what each total adds up, and a last one for the result."""
    steps = problem.program.steps
    totals = [step for step in steps if step.name in TOTALS]
    members = [f"    visit({accessor}{{}});\n" for accessor in accessors[FIRST_SOURCE:]]
    members = ["  template <class Visit>\n  static DEVICE void each_operand(Visit visit) {\n", *members, "  }\n"]
    for stage, last in enumerate([*(step.inputs[0] for step in totals), len(steps) - 1]):
        arguments = f"Constant<{stage}>, const Sum* operands, const Sum* totals, const Sum* numbers"
        members.append(f"\n  static DEVICE Sum apply({arguments}) {{\n{statements(problem.program, last)}  }}\n")
    for stage, step in enumerate(totals):
        joined = FUNCTIONS[TOTALS[step.name]].cuda.format("a", "b", T="Sum")
        members.append(f"\n  static DEVICE Sum join(Constant<{stage}>, Sum a, Sum b) {{ return {joined}; }}\n")
    return (
        f"struct Epilogue {{\n  using Sum = Config::Sum;\n  using Real = Sum;\n"
        f"  using Result = {accessors[RESULT]};\n"
        f"  static constexpr int OPERANDS = {len(problem.operands)}, TOTALS = {len(totals)};\n\n"
        f"{''.join(members)}}};\n\n"
    )


def plan(
    family: str,
    tensors: tuple[TensorSpec, ...],
    sum_type: DType,
    target: Target,
    *,
    walked: Sequence[Dimension],
    tile: Sequence[Dimension],
    counts: Mapping[str, int],
    parameters: Mapping[str, Field],
    constants: Constants,
    blocks: int,
    threads: int,
    types: Mapping[str, str] | None = None,
    epilogue: str = "",
    **launch: Any,
) -> Plan:
    """Threads count through the `walked` dimensions, and each covers those of its `tile` by itself."""
    wide_counts = max(blocks * threads, *counts.values()) >= 2**30
    wide_offsets = any(high - low >= 2**31 for low, high in (tensor.reach for tensor in tensors))

    def strides(dimensions: Sequence[Dimension]) -> Field:
        each = (stride * (d.size > 1) for d in dimensions for stride in d.strides)
        return fields.array([fields.integer(stride, wide_offsets) for stride in each])

    block = ParameterBlock.of(
        {
            "arrays": fields.array([fields.pointer(buffer) for buffer in range(len(tensors))]),
            "sizes": fields.array([fields.divisor(dimension.size) for dimension in walked]),
            "strides": strides(walked),
            "tile_strides": strides(tile),
            "backwards": fields.integer(0),
            **{name: fields.integer(count, wide_counts) for name, count in counts.items()},
            **parameters,
        }
    )
    if blocks > MAX_GRID_X or len(block.image) > MAX_BLOCK_BYTES:
        raise Unsupported(f"a result of {tensors[RESULT]} has too many elements or axes for one launch")
    name, dependent = f"{family}_{tensors[RESULT].dtype.cuda_name}", prefetch.constants(target)["DEPENDENT"]
    source = assemble(
        name=name,
        entry=family,
        types={
            "Sum": sum_type.cuda_name,
            "Count": "i64" if wide_counts else "int",
            "Offset": "i64" if wide_offsets else "int",
            **(types or {}),
        },
        constants={"DEPENDENT": dependent, "ARRAYS": len(tensors), "RANK": len(walked), **constants},
        parameters=block,
        threads=threads,
        epilogue=epilogue,
    )
    kernel = KernelSpec(name, family, {}, source, block, (blocks, 1, 1), threads, dependent=dependent, **launch)
    return Plan((kernel,), tensors, RESULT)


def threads_for(count: int, target: Target) -> int:
    """Small blocks spread a small launch over more SMs."""
    return 256 if count >= 512 * target.sm_count else 128
