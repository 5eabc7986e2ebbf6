"""The host side of indexing.cuh: how a launch covers arrays of any rank and strides."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from convsmith.errors import Unsupported
from convsmith.kernels.codegen.conv_config import MAX_GRID_X
from convsmith.kernels.codegen.expressions import statements
from convsmith.kernels.codegen.source import Code, Constants, assemble
from convsmith.kernels.core import pdl
from convsmith.kernels.costs import costs_of
from convsmith.kernels.family import Family, Pins
from convsmith.program import parameters as fields
from convsmith.program.launch import KernelSpec
from convsmith.program.parameters import MAX_BLOCK_BYTES, Field, ParameterBlock
from convsmith.spec.dtype import DType
from convsmith.spec.elementwise import RESULT, ElementwiseProblem
from convsmith.spec.functions import FUNCTIONS, REDUCTIONS
from convsmith.spec.problem import ProblemT
from convsmith.spec.sizes import gcd, largest, typical
from convsmith.spec.target import Target
from convsmith.spec.tensor import WIDEST_ACCESS_BYTES, TensorSpec

LONGEST_RUN = 8


class Dimension(NamedTuple):
    size: int
    strides: tuple[int, ...]  # of each array

    def cut(self, inner: int) -> tuple["Dimension", "Dimension"]:
        """Two dimensions: the `inner` points of a piece, and the steps from one piece to the next."""
        return Dimension(inner, self.strides), Dimension(self.size // inner, tuple(s * inner for s in self.strides))


def dimensions(
    shape: Sequence[int], strides: Sequence[Sequence[int]], axes: Iterable[int], leader: int
) -> list[Dimension]:
    """These axes in the memory order of the `leader` array, innermost first, and merged where every array allows."""
    given = [Dimension(shape[axis], tuple(each[axis] for each in strides)) for axis in axes if shape[axis] != 1]
    joined: list[Dimension] = []
    for outer in sorted(given, key=lambda dimension: abs(typical(dimension.strides[leader])) or math.inf):
        if joined and outer.strides == tuple(joined[-1].size * stride for stride in joined[-1].strides):
            joined[-1] = joined[-1]._replace(size=joined[-1].size * outer.size)
        else:
            joined.append(outer)
    return joined or [Dimension(1, (0,) * len(strides))]


def run_along(dimension: Dimension, longest: int, *dtypes: DType) -> int:
    """The length of a thread's run: one access of the narrowest of these types, if that divides the dimension."""
    return gcd(dimension.size, longest, WIDEST_ACCESS_BYTES // min(dtype.size_bytes for dtype in dtypes))


def access_width(index: int, array: TensorSpec, run: Dimension, others: Iterable[Dimension]) -> int:
    """How many elements of a run one access moves; 0 if they are all the same one."""
    if run.strides[index] != 1:
        return 0 if run.strides[index] == 0 else 1
    aligned = max(array.alignment_bytes // array.dtype.size_bytes, 1)
    return gcd(aligned, run.size, *(other.strides[index] for other in others if other.size != 1))


def bit_set(members: Iterable[int]) -> Code:
    return Code(f"{sum(1 << member for member in members):#x}ull")


def accessor(index: int, array: TensorSpec, width: int, transposed: bool = False) -> str:
    return f"Array<{index}, {array.dtype.cuda_name}, {width}, {str(transposed).lower()}>"


def functor(problem: ElementwiseProblem, accessors: Sequence[str]) -> str:
    """The C++ Expression, as indexing.cuh describes it."""
    expression, count = problem.expression, len(problem.results)
    reductions = [expression.instructions[index] for index in expression.reductions]
    members = []
    for name, listed in (("result", accessors[:count]), ("operand", accessors[count:])):
        visits = "".join(f"    visit({accessor}{{}});\n" for accessor in listed)
        members.append(f"\n  template <class Visit>\n  static DEVICE void each_{name}(Visit visit) {{\n{visits}  }}\n")
    for stage, last in enumerate([*(reduction.inputs[0] for reduction in reductions), *expression.results]):
        arguments = f"Constant<{stage}>, const Compute* operands, const Compute* reduced, const Compute* scalars"
        members.append(f"\n  static DEVICE Compute apply({arguments}) {{\n{statements(expression, last)}  }}\n")
    for stage, reduction in enumerate(reductions):
        joined = FUNCTIONS[REDUCTIONS[reduction.name]].cuda.format("a", "b", T="Compute")
        members.append(
            f"\n  static DEVICE Compute combine(Constant<{stage}>, Compute a, Compute b) {{ return {joined}; }}\n"
        )
    return (
        "struct Epilogue {\n  using Compute = Config::Compute;\n"
        f"  static constexpr int RESULTS = {count}, OPERANDS = {len(problem.operands)};\n"
        f"  static constexpr int REDUCTIONS = {len(reductions)};\n"
        f"{''.join(members)}}};\n\n"
    )


class Costs(NamedTuple):
    launch_us: float
    l2: float  # the time of bytes that are in L2, relative to memory's
    load_latency: float  # in clocks, of each batch of loads in a thread's loop
    dram_latency: float  # the same, where the loads miss L2
    reduction_latency: float  # in clocks, of combining the lanes' partial results
    bytes_per_clock: float  # into one SM


def memory_us(moved_bytes: float, target: Target) -> float:
    """In a network, the previous launch has left as much in L2 as fits."""
    saved_bytes = (1 - costs_of(target, "elementwise", Costs).l2) * min(moved_bytes, target.l2_bytes)
    return (moved_bytes - saved_bytes) / (target.rates.memory_gb_per_s * 1e3)


def streaming_us(moved_bytes: float, target: Target) -> float:
    """The time of a launch that fills the GPU, and is bound by memory."""
    return costs_of(target, "elementwise", Costs).launch_us + memory_us(moved_bytes, target)


class StreamingConfig(NamedTuple):
    threads: int
    run: int  # the most neighbouring elements that a thread takes


class Streaming(Family[ProblemT, StreamingConfig]):
    """A family whose threads each compute a few results alone. Only timing tells its configs apart."""

    config_type = StreamingConfig

    @abstractmethod
    def tiling(self, problem: ProblemT, longest_run: int) -> tuple[int, int]:
        """The length of a thread's run, and the number of threads in all."""

    def proposals(self, problem: ProblemT, target: Target, pins: Pins) -> Iterator[StreamingConfig]:
        """The usual one comes first, and so wins untimed. Small blocks spread a small launch over more SMs."""
        run, count = self.tiling(problem, LONGEST_RUN)
        blocks = (256, 128) if typical(count) >= 512 * target.sm_count else (128, 256)
        runs = [LONGEST_RUN, run // 2] if run > 1 else [LONGEST_RUN]
        return (StreamingConfig(*each) for each in product(pins.among("threads", blocks), pins.among("run", runs)))

    def why_config_unsupported(self, problem: ProblemT, target: Target, config: StreamingConfig) -> str | None:
        if config.threads % 32 or config.threads > 1024 or LONGEST_RUN % config.run:
            return f"threads must be whole warps up to 1024, and run must divide {LONGEST_RUN}"
        return None

    def estimate(self, problem: ProblemT, target: Target, config: StreamingConfig) -> float:
        return streaming_us(problem.traffic_bytes, target)


def launch(
    family: str,
    config: Any,
    tensors: tuple[TensorSpec, ...],
    compute_type: DType,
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
    name: str | None = None,
    header: str | None = None,
    blocks_per_sm: int = 1,
    wrappers: str = "",
    **rest: Any,
) -> KernelSpec:
    """Threads count through the `walked` dimensions, and each covers those of its `tile` by itself."""
    wide_counts = max(map(largest, (blocks * threads, *counts.values()))) >= 2**30
    wide_offsets = any(tensor.needs_wide_offsets for tensor in tensors)

    def strides(dimensions: Sequence[Dimension]) -> Field:
        each = (stride if d.size != 1 else 0 for d in dimensions for stride in d.strides)
        return fields.array([fields.integer(stride, wide_offsets) for stride in each])

    block = ParameterBlock.of(
        {
            "arrays": fields.array([fields.pointer(buffer) for buffer in range(len(tensors))]),
            "sizes": fields.array([fields.divisor(dimension.size) for dimension in walked]),
            "strides": strides(walked),
            "tile_strides": strides(tile),
            "reverse_tiles": fields.integer(0),
            **{name: fields.integer(count, wide_counts) for name, count in counts.items()},
            **parameters,
        }
    )
    if blocks > MAX_GRID_X or len(block.image) > MAX_BLOCK_BYTES:
        raise Unsupported(f"a result of {tensors[RESULT]} has too many elements or axes for one launch")
    name, dependent = name or f"{family}_{tensors[RESULT].dtype.cuda_name}", pdl.constants(target)["PDL"]
    source = assemble(
        name=name,
        header=header or f"elementwise/{family}.cuh",
        types={
            "Compute": compute_type.cuda_name,
            "Count": "i64" if wide_counts else "int",
            "Offset": "i64" if wide_offsets else "int",
            **(types or {}),
        },
        constants={"PDL": dependent, "ARRAYS": len(walked[0].strides), "RANK": len(walked), **constants},
        parameters=block,
        threads=threads,
        blocks_per_sm=blocks_per_sm,
        epilogue=epilogue,
        wrappers=wrappers,
    )
    return KernelSpec(
        name, family, config._asdict(), source, block, (blocks, 1, 1), threads, dependent=dependent, **rest
    )
