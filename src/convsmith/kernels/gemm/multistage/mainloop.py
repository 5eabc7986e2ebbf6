"""The host side of mainloop.cuh: the limits and the launches of the mma and simt families."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from convsmith.kernels.codegen import conv_config
from convsmith.kernels.codegen.source import Constants
from convsmith.kernels.epilogue import epilogue
from convsmith.kernels.transforms import splitk_reduce, wgrad
from convsmith.program import parameters as fields
from convsmith.program.program import Program
from convsmith.spec.conv import ConvProblem, WgradProblem
from convsmith.spec.expression import Expression
from convsmith.spec.sizes import ceil_div, round_up
from convsmith.spec.target import MAX_REGISTERS_PER_THREAD, Feature, Target
from convsmith.spec.tensor import TensorSpec, channels_last

_USUAL_SPLITS = (2, 3, 4, 5, 6, 8, 12, 16, 24, 32)
_WAVES = (0.5, 1, 2, 3, 4, 6)  # the blocks for each SM that wgrad's split-K aims at


class Load(NamedTuple):
    """How one operand reaches shared memory."""

    transposed: bool  # whether its vectors run along its rows, and not along the reduction
    vector: int  # the elements of one load
    asynchronous: bool = False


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
    a: Load
    b: Load

    @property
    def stage_bytes(self) -> int:
        return self.a_bytes + self.b_bytes

    def k_tiles(self, problem: ConvProblem) -> int:
        return ceil_div(traits_of(problem).gemm_k, self.tile_k)

    def tiles(self, problem: ConvProblem) -> int:
        return traits_of(problem).tiles(self.tile_m, self.tile_n)


@dataclass(frozen=True)
class Operand:
    """How one operand of the GEMM can be read, whatever the tiling."""

    rows: int
    vector: int  # the elements that one aligned load can take along the reduction
    row_vector: int  # and along the rows
    by_pixel: bool
    registers_per_row: int

    def load(self, transposed: bool, chunk: int) -> Load:
        return Load(transposed, min(self.row_vector if transposed else self.vector, chunk))


@dataclass(frozen=True)
class Traits:
    a: Operand
    b: Operand
    gemm_k: int
    products: int  # the number of GEMMs: one for each group and phase

    def tiles(self, tile_m: int, tile_n: int) -> int:
        return ceil_div(self.a.rows, tile_m) * ceil_div(self.b.rows, tile_n) * self.products


def _is_by_pixel(image: TensorSpec, channels: int) -> bool:
    _, channel_stride, *_, column_stride = image.strides
    return channels == 1 or 0 < abs(column_stride) < abs(channel_stride)


def _wgrad_operand(image: TensorSpec, channels: int, rows: int, registers: int) -> Operand:
    return Operand(rows, 1, image.vector_width(1, channels), _is_by_pixel(image, channels), registers)


def _windows(problem: ConvProblem, registers: int) -> Operand:
    """Adjacent windows are adjacent pixels only under a 1x1 filter with no stride or padding."""
    x, is_plain = problem.input, not problem.padded and all(axis.taps == axis.stride == 1 for axis in problem.axes)
    pixel_vector = epilogue.pixel_vector(x.flattened()) if is_plain else 1
    by_pixel = pixel_vector > 1 or _is_by_pixel(x, problem.c)
    return Operand(problem.pixels, x.vector_width(1, problem.c), pixel_vector, by_pixel, registers)


@lru_cache(maxsize=16)
def traits_of(problem: ConvProblem) -> Traits:
    offset = 2 if conv_config.needs_wide_offsets(problem) else 1
    if isinstance(problem, WgradProblem):
        gradient = _wgrad_operand(problem.gradient, problem.k, wgrad.filters_of(problem), offset)
        windows = _wgrad_operand(problem.input, problem.c, problem.gemm_k, offset + (2 if problem.padded else 0))
        return Traits(gradient, windows, problem.pixels, problem.groups)
    counts = 2 if conv_config.needs_wide_counts(problem) else 1
    masked = problem.padding_mode == "zeros" and sum(axis.taps for axis in problem.sub_convs) <= 32
    border = 0 if not problem.padded else 1 if masked else (len(problem.axes) + 1) * counts
    weight = problem.second
    filters = Operand(problem.k, weight.vector_width(1, problem.c), weight.vector_width(0, problem.k), False, offset)
    return Traits(_windows(problem, offset + border), filters, problem.gemm_k, problem.groups * problem.phases)


def usual_splits(problem: ConvProblem, target: Target, tile_m: int, tile_n: int, tile_k: int) -> list[int]:
    """Split-K pays only while the GPU is short of blocks, and each split still has a few k-tiles."""
    traits = traits_of(problem)
    tiles, longest = traits.tiles(tile_m, tile_n), traits.gemm_k // max(128, 4 * tile_k)
    if isinstance(problem, WgradProblem):
        filling = (min(int(waves * target.sm_count) // tiles, longest, wgrad.MAX_SPLITS) for waves in _WAVES)
        return sorted({1, *filter(None, filling)})
    return [1, *(split for split in _USUAL_SPLITS if split <= min(8 * target.sm_count // tiles, longest))]


def _repeats(tiling: Tiling, rows: int, load: Load) -> int:
    """The chunks that a thread loads of one line. See tile_loader.cuh."""
    return (chunks := rows // tiling.chunk) // math.gcd(chunks, tiling.threads) if load.transposed else 1


def _passes(tiling: Tiling, rows: int, load: Load) -> int:
    return round_up(ceil_div(rows * tiling.tile_k // tiling.chunk, tiling.threads), _repeats(tiling, rows, load))


def loads_per_k_tile(tiling: Tiling, rows: int, load: Load) -> int:
    """Load instructions per thread and k-tile."""
    return _passes(tiling, rows, load) * tiling.chunk // load.vector


def registers(problem: ConvProblem, tiling: Tiling) -> int:
    """An estimate, from ptxas's reports, of what a thread needs in order not to spill."""
    traits, total = traits_of(problem), tiling.atom_registers + (22 if problem.padding_mode == "zeros" else 32)
    for rows, operand, load in ((tiling.tile_m, traits.a, tiling.a), (tiling.tile_n, traits.b, tiling.b)):
        pieces, piece_words = tiling.chunk // load.vector, ceil_div(load.vector * problem.input.dtype.size_bytes, 4)
        passes, repeats = _passes(tiling, rows, load), _repeats(tiling, rows, load)
        total += (repeats * pieces if load.transposed else passes) * operand.registers_per_row
        total += 0 if load.asynchronous else loads_per_k_tile(tiling, rows, load) * piece_words
        total += 2 * passes // repeats if load.transposed else 6 * (pieces - 1)  # for the positions in the reduction
    total += (
        12 if problem.has_depth and isinstance(problem, WgradProblem) else 0
    )  # a third coordinate for each of those positions
    return total + 8 if problem.phased else total


def further_registers(problem: ConvProblem, tiling: Tiling) -> int:
    """Registers to compute a thread's own tap, or to hold a vector of pixels. Without them, a tile spills a little."""
    own_tap = problem.taps > 1 and problem.c % tiling.tile_k != 0
    return 6 if own_tap or (problem.output.is_planar and tiling.atom_registers <= 32) else 0


def resident_blocks(problem: ConvProblem, target: Target, tiling: Tiling) -> int:
    needed = registers(problem, tiling)
    needed = max(needed, min(needed + further_registers(problem, tiling), MAX_REGISTERS_PER_THREAD))
    return target.resident_blocks(tiling.threads, needed, tiling.stages * tiling.stage_bytes)


def why_config_unsupported(problem: ConvProblem, target: Target, tiling: Tiling) -> str | None:
    is_wgrad = isinstance(problem, WgradProblem)
    if is_wgrad and any(side & (side - 1) for side in (tiling.tile_m, tiling.tile_n)):
        return "for wgrad, tile_m and tile_n must be powers of two"
    together = (max(tiling.tile_m, tiling.tile_n) if is_wgrad else 8 * tiling.tile_k) // tiling.chunk
    if tiling.threads % 32 or not 32 <= tiling.threads <= 1024 or tiling.threads % together:
        return f"a block of {tiling.threads} threads cannot load this tile"
    if tiling.split_k > wgrad.MAX_SPLITS:
        return f"split_k is {tiling.split_k}; the limit is {wgrad.MAX_SPLITS}"
    if tiling.tiles(problem) > conv_config.MAX_GRID_X:
        return "the tiles outnumber a grid's blocks"
    if tiling.stages * tiling.stage_bytes > target.shared_bytes_per_block:
        return f"the stages do not fit the {target.shared_bytes_per_block} bytes of shared memory on {target.arch}"
    if not resident_blocks(problem, target, tiling):
        return "the tile does not fit the registers"
    return None


def splits_of(problem: ConvProblem, tiling: Tiling) -> tuple[int, int]:
    """The k-tiles of one split, and the number of splits that have any."""
    k_tiles = ceil_div(tiling.k_tiles(problem), tiling.split_k) or 1
    return k_tiles, ceil_div(tiling.k_tiles(problem), k_tiles)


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
    """One launch; or with split-K, one that writes partial accumulators to the workspace, and one that adds them."""
    traits, (k_tiles, count) = traits_of(problem), splits_of(problem, tiling)
    dependent, tiles = target.has(Feature.PDL), tiling.tiles(problem)
    labels: dict[str, Any] = {"family": family, "config": config}
    shape = f"{tiling.tile_m}x{tiling.tile_n}x{tiling.tile_k}"
    parameters = {"k_tiles_per_split": fields.integer(k_tiles)} if count > 1 else {}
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
            "B_OFFSET": tiling.a_bytes,
            "A_TRANSPOSED": tiling.a.transposed,
            "B_TRANSPOSED": tiling.b.transposed,
            "A_VECTOR": tiling.a.vector,
            "B_VECTOR": tiling.b.vector,
            "A_BY_PIXEL": traits.a.by_pixel,
            "B_BY_PIXEL": traits.b.by_pixel,
            "A_ASYNC": tiling.a.asynchronous,
            "B_ASYNC": tiling.b.asynchronous,
            "SPLIT": count > 1,
            "PDL": dependent,
        },
        "threads": tiling.threads,
        "blocks_per_sm": resident_blocks(problem, target, tiling),
        "grid": (tiles, count, 1),
        "shared_bytes": target.shared_bytes_to_spread(tiles * max(count, 1), tiling.stages * tiling.stage_bytes),
        "multiply_adds": round(
            tiles * tiling.k_tiles(problem) * problem.tap_fraction * tiling.tile_m * tiling.tile_n * tiling.tile_k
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
    partial = TensorSpec.dense(
        (images * count, *rest), problem.accumulator_type, channels_last(len(problem.output.shape))
    )
    main = replace(problem, output=partial, epilogue=Expression(), operands=())
    parameters["y"] = fields.view(len(problem.tensors), epilogue.strides_of(partial, conv_config.has_even_result(main)))
    first_split = replace(partial, shape=problem.output.shape)
    launches = (
        conv_config.kernel(main, parameters=parameters, **kernel),
        splitk_reduce.after_split_k(problem.epilogue_spec, target, first_split, count, first_split.size, **labels),
    )
    return Program.of(problem, launches, round_up(partial.span_bytes, 16))
