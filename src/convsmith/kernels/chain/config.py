"""A chain's config, and what follows from it: the tile, the layout of shared memory, the registers and the grid."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from convsmith.kernels.chain.layers import Layers
from convsmith.spec.sizes import ceil_div, least, most, round_up
from convsmith.spec.target import Target

CHUNK = 16  # hidden channels, which a warp takes at a time
MMA_M = 16
_OTHER_REGISTERS = 42  # this and the terms of `_registers` bound ptxas's reports


class ChainConfig(NamedTuple):
    tile_h: int
    tile_w: int
    tile_hidden: int  # the hidden channels of a block
    split: int  # the warps that share a tile, and divide its chunks
    warps: int


class Offsets(NamedTuple):
    """Where each part begins in shared memory."""

    expand: int
    taps: int
    project: int
    expand_operands: int
    depthwise_operands: int
    teams: int


@dataclass(frozen=True)
class Traits:
    mmas_m: int  # along a row of outputs
    patch_rows: int
    patch_columns: int
    patch_c: int
    pixel_bytes: int
    project_pitch_bytes: int
    offsets: Offsets
    hidden_tile_offset: int  # within a team's bytes
    team_bytes: int
    shared_bytes: int
    registers: int
    tiles_down: int
    tiles_across: int
    tiles: int
    channel_tiles: int


def whole_windows(layers: Layers, mmas_m: int) -> int:
    """How many outputs of a row have their whole window among the inputs of so many mma.sync tiles."""
    return min((MMA_M * mmas_m * layers.width.stride - layers.width.taps) // layers.width.stride + 1, MMA_M * mmas_m)


def can_wrap(layers: Layers, mmas_m: int) -> bool:
    """Whether one tile holds a whole row, with enough padding on its left to serve as that on its right."""
    axis, columns = layers.width, MMA_M * mmas_m * layers.width.stride
    needed = (axis.outputs - 1) * axis.stride + axis.taps
    return axis.outputs <= MMA_M * mmas_m and axis.before + axis.size <= columns and needed <= columns + axis.before


def _registers(layers: Layers, config: ChainConfig, mmas_m: int) -> int:
    height, width, row = layers.height, layers.width, 8 * mmas_m * layers.width.stride
    expand = 4 * ceil_div(layers.expansion.c, layers.k_block) if layers.expansion else 0
    project = layers.projected_filters // 4
    count = _OTHER_REGISTERS + row + 2 * project * config.tile_h * mmas_m
    count += 4 * sum(len(layer.operands) for layer in (layers.expansion, layers.depthwise) if layer)
    count += 4 * len(layers.prologue.operands) if layers.prologue else 0
    if not layers.depthwise:  # it holds the patch, and needs the two layers' filters one after the other
        return count + expand * mmas_m + max(expand, project) // 2
    count += 4 * layers.depthwise.taps + 4 * max(width.taps - width.stride, 0) + expand + project
    return count + 8 * mmas_m * min(ceil_div(height.taps, height.stride), config.tile_h) + (row if expand else 0)


def _odd_multiple(size_bytes: int, unit: int) -> int:
    """As a stride, it puts successive rows' units in different banks."""
    return (ceil_div(size_bytes, unit) | 1) * unit


@lru_cache(maxsize=4096)
def traits_of(layers: Layers, config: ChainConfig) -> Traits:
    height, width, hidden, mmas_m = layers.height, layers.width, config.tile_hidden, ceil_div(config.tile_w, MMA_M)
    rows, columns = (config.tile_h - 1) * height.stride + height.taps, MMA_M * mmas_m * width.stride
    patch_c = round_up(layers.expansion.c, layers.k_block) if layers.expansion else hidden
    # ldmatrix reads 16 bytes of each pixel, and a quad reads one chunk.
    size = layers.element_bytes
    pixel_bytes = _odd_multiple(size * patch_c, 16 if layers.expansion else size * CHUNK)
    pitch_bytes = _odd_multiple(size * hidden, size * CHUNK)
    filters = layers.projected_filters
    sizes = (
        hidden * pixel_bytes if layers.expansion else 0,
        4 * hidden * layers.depthwise.taps if layers.depthwise else 0,
        filters * pitch_bytes,
        *(4 * hidden * len(layer.operands) if layer else 0 for layer in (layers.expansion, layers.inner_depthwise)),
    )
    offsets = Offsets(0, *accumulate(sizes))
    partials_bytes = 4 * config.split * config.tile_h * mmas_m * MMA_M * filters if config.split > 1 else 0
    patch_bytes = rows * columns * pixel_bytes
    team_bytes = max(patch_bytes + (columns * pitch_bytes if layers.stores_hidden else 0), partials_bytes)
    down, across = ceil_div(height.outputs, config.tile_h), ceil_div(width.outputs, config.tile_w)
    return Traits(
        mmas_m,
        rows,
        columns,
        patch_c,
        pixel_bytes,
        pitch_bytes,
        offsets,
        patch_bytes,
        team_bytes,
        shared_bytes=offsets.teams + config.warps // config.split * team_bytes,
        registers=_registers(layers, config, mmas_m),
        tiles_down=down,
        tiles_across=across,
        tiles=layers.images * down * across,
        channel_tiles=ceil_div(layers.hidden, hidden),
    )


def resident_blocks(target: Target, config: ChainConfig, traits: Traits) -> int:
    return target.resident_blocks(32 * config.warps, traits.registers, traits.shared_bytes)


def blocks_for_each_channel_tile(target: Target, config: ChainConfig, traits: Traits) -> int:
    """One wave at most. Every block loads the weights, so an SM gets a second only if the first has no idle team."""
    gpu = target.jit_target or target
    spread = least(traits.tiles, most(gpu.sm_count // traits.channel_tiles, 1))
    wave = most(gpu.sm_count * resident_blocks(gpu, config, traits) // traits.channel_tiles, 1)
    return least(most(ceil_div(traits.tiles, config.warps // config.split), spread), wave)
