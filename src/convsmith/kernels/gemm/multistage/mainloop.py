"""The host side of tiled_gemm.cuh: the limits and the plan that the simt and mma families share."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from convsmith.kernels.codegen import conv_config
from convsmith.kernels.codegen.source import Constants
from convsmith.kernels.epilogue import epilogue
from convsmith.kernels.transforms import splitk_reduce, wgrad
from convsmith.program import parameters as fields
from convsmith.program.program import Program
from convsmith.program.sizes import ceil_div, round_up
from convsmith.spec.conv import ConvProblem, WgradProblem
from convsmith.spec.expression import Expression
from convsmith.spec.target import MAX_REGISTERS_PER_THREAD, Feature, Target
from convsmith.spec.tensor import CHANNELS_LAST, TensorSpec

_USUAL_SPLITS = (2, 3, 4, 5, 6, 8, 12, 16, 24, 32)
_WAVES = (0.5, 1, 2, 3, 4, 6)  # of blocks to an SM, that a split of wgrad aims at


@dataclass(frozen=True)
class Tiling:
    """What a family derives from one of its configs."""

    tile_m: int
    tile_n: int
    tile_k: int
    split_k: int
    threads: int
    stages: int
    a_bytes: int
    b_bytes: int
    chunk: int  # the elements that a thread loads side by side
    atom_registers: int
    a_async: bool = False
    b_async: bool = False

    @property
    def stage_bytes(self) -> int:
        return self.a_bytes + self.b_bytes

    def steps(self, problem: ConvProblem) -> int:
        return ceil_div(traits_of(problem).depth, self.tile_k)

    def tiles(self, problem: ConvProblem) -> int:
        return traits_of(problem).tiles(self.tile_m, self.tile_n)


@dataclass(frozen=True)
class Operand:
    """How one operand of the GEMM can be read, whatever the tiling."""

    rows: int
    vector: int
    by_pixel: bool
    registers_per_row: int


@dataclass(frozen=True)
class Traits:
    a: Operand
    b: Operand
    depth: int
    products: int  # one for each group and phase

    def tiles(self, tile_m: int, tile_n: int) -> int:
        return ceil_div(self.a.rows, tile_m) * ceil_div(self.b.rows, tile_n) * self.products


def _image(tensor: TensorSpec, channels: int, rows: int, registers: int) -> Operand:
    _, channel_stride, _, column_stride = tensor.strides
    by_pixel = channels == 1 or 0 < abs(column_stride) < abs(channel_stride)
    return Operand(rows, tensor.vector_width(1, channels), by_pixel, registers)


@lru_cache(maxsize=16)
def traits_of(problem: ConvProblem) -> Traits:
    offset = 2 if conv_config.needs_wide_offsets(problem) else 1
    if isinstance(problem, WgradProblem):
        gradient = _image(problem.gradient, problem.k, wgrad.filters_of(problem), offset)
        windows = _image(problem.input, problem.c, problem.terms, offset + 2 * problem.padded)
        return Traits(gradient, windows, problem.pixels, problem.groups)
    masked = problem.padding_mode == "zeros" and sum(axis.taps for axis in problem.sweeps) <= 32
    border = 0 if not problem.padded else 1 if masked else 6 if conv_config.needs_wide_counts(problem) else 3
    filters = Operand(problem.k, problem.second.vector_width(1, problem.c), False, offset)
    windows = _image(problem.input, problem.c, problem.pixels, offset + border)
    return Traits(windows, filters, problem.terms, problem.groups * problem.phases)


def usual_splits(problem: ConvProblem, target: Target, tile_m: int, tile_n: int, tile_k: int) -> list[int]:
    """Splitting pays only while the GPU is short of blocks, and each share keeps a few steps."""
    traits = traits_of(problem)
    tiles, longest = traits.tiles(tile_m, tile_n), traits.depth // max(128, 4 * tile_k)
    if isinstance(problem, WgradProblem):
        filling = (min(int(waves * target.sm_count) // tiles, longest, wgrad.MAX_SHARES) for waves in _WAVES)
        return sorted({1, *filter(None, filling)})
    return [1, *(split for split in _USUAL_SPLITS if split <= min(8 * target.sm_count // tiles, longest))]


def _passes(tiling: Tiling, rows: int) -> int:
    return ceil_div(rows * tiling.tile_k // tiling.chunk, tiling.threads)


def loads_per_step(tiling: Tiling, rows: int, vector: int) -> int:
    """Load instructions per thread and step."""
    return _passes(tiling, rows) * tiling.chunk // min(vector, tiling.chunk)


def registers(problem: ConvProblem, tiling: Tiling) -> int:
    """An estimate, from ptxas's reports, of what a thread needs in order not to spill."""
    traits, total = traits_of(problem), tiling.atom_registers + (22 if problem.padding_mode == "zeros" else 32)
    turned = isinstance(problem, WgradProblem)
    for rows, operand, asynchronous in (
        (tiling.tile_m, traits.a, tiling.a_async),
        (tiling.tile_n, traits.b, tiling.b_async),
    ):
        width = min(operand.vector, tiling.chunk)
        pieces, piece_words = tiling.chunk // width, ceil_div(width * problem.input.dtype.size_bytes, 4)
        total += (pieces if turned else _passes(tiling, rows)) * operand.registers_per_row
        total += 0 if asynchronous else loads_per_step(tiling, rows, width) * piece_words
        total += 2 * _passes(tiling, rows) if turned else 6 * (pieces - 1)  # for the terms
    total += 8 * problem.phased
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
    turned = isinstance(problem, WgradProblem)
    if turned and any(side & (side - 1) for side in (tiling.tile_m, tiling.tile_n)):
        return "for wgrad, tile_m and tile_n must be powers of two"
    together = (max(tiling.tile_m, tiling.tile_n) if turned else 8 * tiling.tile_k) // tiling.chunk
    if tiling.threads % 32 or not 32 <= tiling.threads <= 1024 or tiling.threads % together:
        return f"a block of {tiling.threads} threads cannot load this tile"
    if tiling.split_k > wgrad.MAX_SHARES:
        return f"split_k is {tiling.split_k}; the limit is {wgrad.MAX_SHARES}"
    if tiling.tiles(problem) > conv_config.MAX_GRID_X:
        return "the tiles outnumber a grid's blocks"
    if tiling.stages * tiling.stage_bytes > target.shared_bytes_per_block:
        return f"the stages do not fit the {target.shared_bytes_per_block} bytes of shared memory on {target.arch}"
    if not resident_blocks(problem, target, tiling):
        return "the tile does not fit the registers"
    return None


def shares_of(problem: ConvProblem, tiling: Tiling) -> tuple[int, int]:
    """The steps of one share of the reduction, and the number of shares that have any."""
    steps = ceil_div(tiling.steps(problem), tiling.split_k) or 1
    return steps, ceil_div(tiling.steps(problem), steps)


def build(
    problem: ConvProblem,
    target: Target,
    tiling: Tiling,
    *,
    family: str,
    config: Mapping[str, Any],
    constants: Constants,
    precision: str = "full",
) -> Program:
    """One launch; or with split-K, one that writes each share's sums to the workspace, and one that adds them."""
    traits, (steps, count) = traits_of(problem), shares_of(problem, tiling)
    dependent, tiles = target.has(Feature.PDL), tiling.tiles(problem)
    labels: dict[str, Any] = {"family": family, "config": config}
    shape = f"{tiling.tile_m}x{tiling.tile_n}x{tiling.tile_k}"
    parameters = {"steps_per_share": fields.integer(steps)} if count > 1 else {}
    kernel: dict[str, Any] = {
        "name": conv_config.kernel_name(family, problem, precision, shape),
        "precision": precision,
        "header": f"gemm/multistage/{family}.cuh",
        "constants": {
            "TILE_M": tiling.tile_m,
            "TILE_N": tiling.tile_n,
            "TILE_K": tiling.tile_k,
            **constants,
            "STAGES": tiling.stages,
            "STAGE_BYTES": tiling.stage_bytes,
            "TILE_B": tiling.a_bytes,
            "A_VECTOR": traits.a.vector,
            "B_VECTOR": traits.b.vector,
            "A_BY_PIXEL": traits.a.by_pixel,
            "B_BY_PIXEL": traits.b.by_pixel,
            "A_ASYNC": tiling.a_async,
            "B_ASYNC": tiling.b_async,
            "SPLIT": count > 1,
            "DEPENDENT": dependent,
        },
        "threads": tiling.threads,
        "blocks_per_sm": resident_blocks(problem, target, tiling),
        "grid": (tiles, count, 1),
        "shared_bytes": target.shared_bytes_to_spread(tiles * max(count, 1), tiling.stages * tiling.stage_bytes),
        "multiply_adds": round(
            tiles * tiling.steps(problem) * problem.busy * tiling.tile_m * tiling.tile_n * tiling.tile_k
        ),
        "dependent": dependent,
        **labels,
    }
    if isinstance(problem, WgradProblem):
        if not count:
            return wgrad.zeros(problem, target, **labels)
        direct = wgrad.is_direct(problem, problem.c, count)
        return wgrad.plan(problem, target, pitch=problem.c, count=count, direct=direct, parameters=parameters, **kernel)
    if count == 1:
        return Program.of(problem, (conv_config.kernel(problem, parameters=parameters, **kernel),))

    images, *rest = problem.output.shape
    partial = TensorSpec.dense((images * count, *rest), problem.sum_type, CHANNELS_LAST)
    main = replace(problem, output=partial, epilogue=Expression(), operands=())
    parameters["y"] = fields.view(len(problem.tensors), epilogue.strides_of(partial, conv_config.has_even_result(main)))
    first_share = replace(partial, shape=problem.output.shape)
    launches = (
        conv_config.kernel(main, parameters=parameters, **kernel),
        splitk_reduce.sum_shares(problem.epilogue_spec, target, first_share, count, first_share.size, **labels),
    )
    return Program.of(problem, launches, round_up(partial.span_bytes, 16))
