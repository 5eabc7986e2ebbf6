"""The host side of output_tile.cuh: how tiles of outputs cover a problem."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from convsmith.kernels.codegen.source import Code, Constants
from convsmith.kernels.core import pdl
from convsmith.kernels.epilogue import epilogue
from convsmith.program import parameters as fields
from convsmith.program.parameters import Field
from convsmith.spec.conv import INPUT, SECOND, Axis, ConvProblem
from convsmith.spec.sizes import ceil_div, largest, least, smallest
from convsmith.spec.target import Feature, Target

MAX_TILES = 2**30
HELD_WORDS = 24  # the registers that a thread fills with loads before it stores any
_MAX_STEP, _MAX_DILATION = 16, 2**16


class Tile(NamedTuple):
    """Its sides, in outputs."""

    rows: int
    columns: int
    planes: int = 1


class Lattice(NamedTuple):
    """One axis, as an output tile sees it."""

    axis: Axis
    dilation: int  # between the inputs of a patch
    spacing: int  # between the outputs of a tile
    step: int  # between windows, within a patch
    lag: int  # how much later the windows of some phase begin

    @property
    def outputs(self) -> int:
        """The most that one tile can hold."""
        return ceil_div(self.axis.outputs, self.spacing)

    def tiles(self, side: int) -> int:
        whole, rest = divmod(self.axis.outputs, side * self.spacing)
        return whole * self.spacing + least(rest, self.spacing)

    def patch(self, side: int) -> int:
        return (side - 1) * self.step + self.axis.taps + self.lag

    def sides(self, unit: int, counts: Iterable[int]) -> list[int]:
        """These multiples of the unit, cut down to what covers the axis."""
        return sorted({min(count, ceil_div(self.outputs, unit)) * unit for count in counts})


def lattice_of(whole: Axis) -> Lattice:
    axis = whole.sub_conv
    lag = max((axis.before - whole.lead_of(i) for i in range(whole.phases) if whole.taps_of(i)), default=0)
    dilation = axis.dilation if axis.taps > 1 else axis.stride
    common = math.gcd(dilation, axis.stride)
    return Lattice(axis, dilation, dilation // common, axis.stride // common, lag)


@lru_cache(maxsize=16)
def lattices(problem: ConvProblem) -> tuple[Lattice, Lattice]:
    """Of the height and the width."""
    return lattice_of(problem.height), lattice_of(problem.width)


def why_unsupported(problem: ConvProblem) -> str | None:
    if any(each.step > _MAX_STEP or each.dilation > _MAX_DILATION for each in map(lattice_of, problem.axes)):
        return f"a patch takes strides up to {_MAX_STEP}, and dilations up to {_MAX_DILATION}"
    return None


def constants(problem: ConvProblem, target: Target, tile: Tile, borders: Sequence[str]) -> Constants:
    (height, width), depth = lattices(problem), lattice_of(problem.depth)
    return {
        "TILE_D": tile.planes,
        "DILATION_D": depth.dilation,
        "STEP_D": depth.step,
        "TILE_H": tile.rows,
        "TILE_W": tile.columns,
        "DILATION_H": height.dilation,
        "DILATION_W": width.dilation,
        "STEP_H": height.step,
        "STEP_W": width.step,
        "PADDING_D": Code(f"Padding::{borders[0]}"),
        "PADDING_H": Code(f"Padding::{borders[-2]}"),
        "PADDING_W": Code(f"Padding::{borders[-1]}"),
        "WIDE_PADDING": any(
            max(largest(axis.before), largest(axis.after)) >= smallest(axis.size) for axis in problem.sub_convs
        ),
        "X_BY_PIXEL": problem.input.is_planar,
        "Y_PIXEL_VECTOR": epilogue.pixel_vector(problem.output) if width.spacing == 1 and not problem.phased else 1,
        "HELD_WORDS": HELD_WORDS,
        "CP_ASYNC": target.has(Feature.CP_ASYNC),
        "THROUGH_L1": False,
        **pdl.constants(target),
    }


def parameters(
    problem: ConvProblem, target: Target, tile: Tile, blocks: int, prefetches_input: bool
) -> dict[str, Field]:
    height, width = lattices(problem)
    wanted = (INPUT, SECOND) if prefetches_input else () if problem.direction == "wgrad" else (SECOND,)
    return {
        "tiles_down": fields.divisor(height.tiles(tile.rows)),
        "tiles_across": fields.divisor(width.tiles(tile.columns)),
        **({"tiles_deep": fields.divisor(lattice_of(problem.depth).tiles(tile.planes))} if problem.has_depth else {}),
        **pdl.spans(problem, target, wanted, least(blocks, target.sm_count)),  # only the first wave prefetches
    }


def usually_prefetches(problem: ConvProblem, target: Target) -> bool:
    """A large input keeps memory busy without a prefetch."""
    return problem.input.span_bytes < target.l2_bytes // 2


def wavefronts(addresses: Iterable[int], size_bytes: int) -> int:
    """The wavefronts of one shared-memory access by a warp. Accesses of 8 or 16 bytes go by half or quarter warps."""
    lanes, together = list(addresses), 128 // max(size_bytes, 4)
    total = 0
    for first in range(0, len(lanes), together):
        cells = {address // max(size_bytes, 4) for address in lanes[first : first + together]}
        banks = [cell % together for cell in cells]
        total += max(map(banks.count, banks))
    return total
