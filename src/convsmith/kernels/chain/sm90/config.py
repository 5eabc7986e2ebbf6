"""A config of the wgmma_chain family, and what follows from it: the layout of shared memory and the registers."""

from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from convsmith.kernels.chain.layers import Layers
from convsmith.kernels.gemm.sm90.back_to_back import (
    REGISTERS_AFTER_EXCHANGE,
    STAGE_BARRIER_BYTES,
    WARPGROUP_ROWS,
    room_for,
)
from convsmith.kernels.gemm.tma.conv_maps import ROW_BYTES
from convsmith.spec.sizes import ceil_div, round_up
from convsmith.spec.target import Target

_OTHER_REGISTERS = 28
_MOST_RESIDUAL_STAGES = 6


class WgmmaChainConfig(NamedTuple):
    warpgroups: int  # each takes 64 pixels
    tile_hidden: int  # the hidden channels of a chunk
    keep_weights: bool
    pingpong: bool

    @property
    def tile_m(self) -> int:
        return WARPGROUP_ROWS * self.warpgroups

    @property
    def threads(self) -> int:
        return 128 * (self.warpgroups + 1)

    @property
    def exchanged_registers(self) -> tuple[int, int]:
        return REGISTERS_AFTER_EXCHANGE.get(self.warpgroups, (0, 0))


class Layout(NamedTuple):
    """Of shared memory. Offsets count bytes."""

    pixel_stages: int
    weight_stages: int
    hidden_stages: int
    expand_offset: int
    project_offset: int
    hidden_offset: int
    expand_operands_offset: int
    operands_offset: int
    barrier_offset: int

    @property
    def size_bytes(self) -> int:
        stages = self.pixel_stages + 2 * self.weight_stages + self.hidden_stages
        return self.barrier_offset + STAGE_BARRIER_BYTES * stages


def tile_n(layers: Layers) -> int:
    return round_up(layers.last.k, 16)


def row_bytes(channels: int) -> int:
    """Of a box. It is half the usual, if that saves padding."""
    return ROW_BYTES // 2 if round_up(2 * channels, ROW_BYTES // 2) % ROW_BYTES else ROW_BYTES


def spare_registers(layers: Layers, target: Target, config: WgmmaChainConfig) -> int:
    """What a consumer has beside the accumulators of both products. ptxas also needs each to fit those at entry."""
    at_entry, widths = target.registers_for(1, config.threads), (tile_n(layers), config.tile_hidden)
    if max(widths) // 2 + _OTHER_REGISTERS > at_entry:
        return -1
    others = _OTHER_REGISTERS + (config.tile_hidden // 16 if layers.stores_hidden else 0)
    return (config.exchanged_registers[1] or at_entry) - sum(widths) // 2 - others


def issues_together(layers: Layers, target: Target, config: WgmmaChainConfig) -> bool:
    return spare_registers(layers, target, config) >= config.tile_hidden // 4


@lru_cache(maxsize=256)
def layout_of(layers: Layers, target: Target, config: WgmmaChainConfig, has_one_round: bool) -> Layout | None:
    """Each pipeline starts as shallow as it can be, and they then deepen in the order of their need."""
    channels, filters, chunks = layers.first.c, tile_n(layers), ceil_div(layers.hidden, config.tile_hidden)

    def fitting(pixels: int, weights: int, hidden: int) -> Layout | None:
        sizes = (
            max(room_for(pixels, config.tile_m, each, row_bytes(each)) for each in (channels, filters)),
            room_for(weights, config.tile_hidden, channels, row_bytes(channels)),
            room_for(weights, filters, config.tile_hidden, ROW_BYTES),
            room_for(hidden, config.tile_m, config.tile_hidden, ROW_BYTES) if layers.stores_hidden else 0,
            4 * len(layers.first.operands) * chunks * config.tile_hidden,
            4 * len(layers.last.operands) * filters,
        )
        layout = Layout(pixels, weights, hidden, *accumulate(sizes))
        return layout if layout.size_bytes <= target.shared_bytes_per_block else None

    depths = {"pixels": 1, "weights": chunks if config.keep_weights else 2, "hidden": 2 if layers.residuals else 1}
    wanted = {
        "pixels": 2 if has_one_round else 3,
        "weights": chunks if config.keep_weights else 4,
        "hidden": _MOST_RESIDUAL_STAGES if layers.residuals else 1,
    }
    for name in ("hidden", "pixels", "hidden", "pixels", "weights", "hidden", "hidden", "weights"):
        if depths[name] < wanted[name] and fitting(**depths | {name: depths[name] + 1}):
            depths[name] += 1
    return fitting(**depths)
