"""The host side of tiled_gemm.cuh: the limits and the plan that the simt and mma families share."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from convsmith.kernels import conv
from convsmith.kernels import parameters as fields
from convsmith.kernels.arithmetic import ceil_div, round_up
from convsmith.kernels.plan import KernelSpec, Plan
from convsmith.kernels.source import Constants
from convsmith.spec.epilogue import Epilogue
from convsmith.spec.problem import OUTPUT, ConvProblem
from convsmith.spec.target import MAX_REGISTERS_PER_THREAD, Feature, Target
from convsmith.spec.tensor import CHANNELS_LAST, TensorSpec

MAX_SPLIT_K = 1024
_USUAL_SPLITS = (2, 3, 4, 5, 6, 8, 12, 16, 24, 32)
_SUM_THREADS = 128


@dataclass(frozen=True)
class Tiling:
    """What a family derives from one of its configs."""

    tile_m: int
    tile_n: int
    tile_k: int
    split_k: int
    threads: int
    stages: int
    pixel_tile_bytes: int
    filter_tile_bytes: int
    chunk: int  # the terms that a thread loads side by side
    atom_registers: int
    x_async: bool = False
    f_async: bool = False

    @property
    def stage_bytes(self) -> int:
        return self.pixel_tile_bytes + self.filter_tile_bytes

    def steps(self, problem: ConvProblem) -> int:
        return ceil_div(problem.terms, self.tile_k)

    def tiles(self, problem: ConvProblem) -> int:
        return ceil_div(problem.pixels, self.tile_m) * ceil_div(problem.k, self.tile_n) * problem.groups


@dataclass(frozen=True)
class Traits:
    """How a problem's arrays can be read, whatever the tiling."""

    x_vector: int
    f_vector: int
    x_by_pixel: bool
    registers_per_pixel_row: int
    registers_per_filter_row: int


@lru_cache(maxsize=16)
def traits_of(problem: ConvProblem) -> Traits:
    _, channel_stride, _, column_stride = problem.input.strides
    by_pixel = problem.c == 1 or 0 < abs(column_stride) < abs(channel_stride)
    offset = 2 if conv.needs_wide_offsets(problem) else 1
    masked = problem.padding_mode == "zeros" and problem.height.taps + problem.width.taps <= 32
    border = 0 if not problem.padded else 1 if masked else 6 if conv.needs_wide_counts(problem) else 3
    x_vector, f_vector = (tensor.vector_width(1, problem.c) for tensor in (problem.input, problem.weight))
    return Traits(x_vector, f_vector, by_pixel, offset + border, offset)


def usual_splits(problem: ConvProblem, target: Target, tile_m: int, tile_n: int, tile_k: int) -> list[int]:
    """Splitting pays only while the GPU is short of blocks, and each share keeps a few steps."""
    tiles = ceil_div(problem.pixels, tile_m) * ceil_div(problem.k, tile_n) * problem.groups
    most = min(8 * target.sm_count // tiles, problem.terms // max(128, 4 * tile_k))
    return [1, *(split for split in _USUAL_SPLITS if split <= most)]


def _passes(tiling: Tiling, rows: int) -> int:
    return ceil_div(rows * tiling.tile_k // tiling.chunk, tiling.threads)


def loads_per_step(tiling: Tiling, rows: int, vector: int) -> int:
    """Load instructions per thread and step."""
    return _passes(tiling, rows) * tiling.chunk // min(vector, tiling.chunk)


def registers(problem: ConvProblem, tiling: Tiling) -> int:
    """An estimate, from ptxas's reports, of what a thread needs in order not to spill."""
    traits, total = traits_of(problem), tiling.atom_registers + (22 if problem.padding_mode == "zeros" else 32)
    for rows, vector, asynchronous, per_row in (
        (tiling.tile_m, traits.x_vector, tiling.x_async, traits.registers_per_pixel_row),
        (tiling.tile_n, traits.f_vector, tiling.f_async, traits.registers_per_filter_row),
    ):
        piece_words = ceil_div(min(vector, tiling.chunk) * problem.input.dtype.size_bytes, 4)
        total += _passes(tiling, rows) * per_row + (
            0 if asynchronous else loads_per_step(tiling, rows, vector) * piece_words
        )
        total += 6 * (tiling.chunk // min(vector, tiling.chunk) - 1)  # each piece has a term of its own
    return total


def further_registers(problem: ConvProblem, tiling: Tiling) -> int:
    """For finding a tap of its own, or for holding a vector of pixels. A tile that lacks only these still runs."""
    own_tap = problem.taps > 1 and problem.c % tiling.tile_k != 0
    return 6 * (own_tap or (problem.output.is_planar and tiling.atom_registers <= 32))


def resident_blocks(problem: ConvProblem, target: Target, tiling: Tiling) -> int:
    needed = registers(problem, tiling)
    needed = max(needed, min(needed + further_registers(problem, tiling), MAX_REGISTERS_PER_THREAD))
    return target.resident_blocks(tiling.threads, needed, tiling.stages * tiling.stage_bytes)


def flaw(problem: ConvProblem, target: Target, tiling: Tiling) -> str | None:
    if tiling.threads % 32 or not 32 <= tiling.threads <= 1024 or tiling.threads % (8 * tiling.tile_k // tiling.chunk):
        return f"a block of {tiling.threads} threads cannot load this tile"
    if tiling.split_k > MAX_SPLIT_K:
        return f"split_k is {tiling.split_k}; the limit is {MAX_SPLIT_K}"
    if tiling.tiles(problem) > conv.MAX_GRID_X:
        return "the tiles outnumber a grid's blocks"
    if tiling.stages * tiling.stage_bytes > target.shared_bytes_per_block:
        return f"the stages do not fit the {target.shared_bytes_per_block} bytes of shared memory on {target.arch}"
    if not resident_blocks(problem, target, tiling):
        return "the tile does not fit the registers"
    return None


def shares_of(problem: ConvProblem, tiling: Tiling) -> tuple[int, int]:
    """The steps of one share of the reduction, and the number of shares that have any."""
    steps = ceil_div(tiling.steps(problem), tiling.split_k)
    return steps, ceil_div(tiling.steps(problem), steps)


def _partial_sums(problem: ConvProblem, shares: int) -> TensorSpec:
    n, *rest = problem.output.shape
    return TensorSpec.dense((n * shares, *rest), problem.input.dtype.sum_type, CHANNELS_LAST)


def build(
    problem: ConvProblem,
    target: Target,
    tiling: Tiling,
    *,
    family: str,
    config: Mapping[str, Any],
    constants: Constants,
) -> Plan:
    """One launch; or with split-K, one that writes each share's sums to the workspace, and one that adds them."""
    traits, (steps, shares) = traits_of(problem), shares_of(problem, tiling)
    dependent = target.has(Feature.DEPENDENT_LAUNCH)
    launch: dict[str, Any] = {"family": family, "config": config, "dependent": dependent}
    workspace, partial = len(problem.tensors), _partial_sums(problem, shares)

    main, parameters = problem, {}
    if shares > 1:
        main = replace(problem, output=partial, epilogue=Epilogue(), operands=())
        parameters = {
            "y": fields.view(workspace, conv.result_strides(main, partial)),
            "steps_per_share": fields.integer(steps),
        }
    multiply = conv.kernel(
        main,
        name=f"{family}_fprop_{problem.input.dtype.cuda_name}_{tiling.tile_m}x{tiling.tile_n}x{tiling.tile_k}",
        entry=family,
        constants={
            "TILE_M": tiling.tile_m,
            "TILE_N": tiling.tile_n,
            "TILE_K": tiling.tile_k,
            **constants,
            "STAGES": tiling.stages,
            "STAGE_BYTES": tiling.stage_bytes,
            "FILTER_TILE": tiling.pixel_tile_bytes,
            "X_VECTOR": traits.x_vector,
            "F_VECTOR": traits.f_vector,
            "X_BY_PIXEL": traits.x_by_pixel,
            "X_ASYNC": tiling.x_async,
            "F_ASYNC": tiling.f_async,
            "SPLIT": shares > 1,
            "DEPENDENT": dependent,
        },
        parameters=parameters,
        threads=tiling.threads,
        blocks_per_sm=resident_blocks(problem, target, tiling),
        grid=(tiling.tiles(problem), shares, 1),
        shared_bytes=target.shared_bytes_to_spread(tiling.tiles(problem) * shares, tiling.stages * tiling.stage_bytes),
        multiply_adds=tiling.tiles(problem) * tiling.steps(problem) * tiling.tile_m * tiling.tile_n * tiling.tile_k,
        **launch,
    )
    if shares == 1:
        return Plan((multiply,), problem.tensors, OUTPUT)
    launches = (multiply, _sum_shares(problem, partial, workspace, shares, launch))
    return Plan(launches, problem.tensors, OUTPUT, round_up(partial.span_bytes, 16))


def _sum_shares(
    problem: ConvProblem, partial: TensorSpec, workspace: int, shares: int, launch: Mapping[str, Any]
) -> KernelSpec:
    run = partial.vector_width(1, problem.k)
    return conv.kernel(
        problem,
        name=f"sum_shares_{problem.output.dtype.cuda_name}",
        entry="sum_shares",
        constants={"TILE_N": run, "DEPENDENT": launch["dependent"]},
        parameters={"partial": fields.view(workspace), "shares": fields.integer(shares)},
        threads=_SUM_THREADS,
        grid=(ceil_div(problem.output.size // run, _SUM_THREADS), 1, 1),
        **launch,
    )
