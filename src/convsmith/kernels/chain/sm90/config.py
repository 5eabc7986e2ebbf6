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
from convsmith.kernels.gemm.tma import conv_maps
from convsmith.kernels.gemm.tma.conv_maps import ROW_BYTES
from convsmith.spec.sizes import ceil_div, round_up
from convsmith.spec.target import Target

_OTHER_REGISTERS = 28
_MOST_RESIDUAL_STAGES, _MOST_STAGES = 6, 10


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
    expand_stages: int
    project_stages: int
    hidden_stages: int
    expand_offset: int
    project_offset: int
    hidden_offset: int
    expand_operands_offset: int
    operands_offset: int
    lead_operands_offset: int
    barrier_offset: int

    @property
    def size_bytes(self) -> int:
        stages = self.pixel_stages + self.expand_stages + self.project_stages + self.hidden_stages
        return self.barrier_offset + STAGE_BARRIER_BYTES * stages


def tile_n(layers: Layers) -> int:
    """The projection's filters, padded. A chain without a projection gets the smallest tile, and does not use it."""
    return round_up(layers.last.k if layers.projection else 1, layers.k_block)


def lead_filters(layers: Layers) -> int:
    return round_up(layers.first.c, layers.k_block)


def lead_tile_k(layers: Layers, config: WgmmaChainConfig) -> int:
    return min(conv_maps.tile_k(layers.lead or layers.first), config.tile_hidden)


def lead_k_tiles(layers: Layers, config: WgmmaChainConfig) -> int:
    return layers.lead.taps * ceil_div(layers.lead.c, lead_tile_k(layers, config)) if layers.lead else 0


def row_bytes(layers: Layers, channels: int) -> int:
    """Of a box. It is half the usual, if that saves padding."""
    return ROW_BYTES // 2 if round_up(layers.element_bytes * channels, ROW_BYTES // 2) % ROW_BYTES else ROW_BYTES


def spare_registers(layers: Layers, target: Target, config: WgmmaChainConfig) -> int:
    """What a consumer has beside the accumulators of both products. ptxas also needs each to fit those at entry."""
    at_entry, widths = target.registers_for(1, config.threads), (tile_n(layers), config.tile_hidden)
    if max(*widths, lead_filters(layers) if layers.lead else 0) // 2 + _OTHER_REGISTERS > at_entry:
        return -1
    others = _OTHER_REGISTERS + (config.tile_hidden // 16 if layers.stores_hidden else 0)
    return (config.exchanged_registers[1] or at_entry) - sum(widths) // 2 - others


def issues_together(layers: Layers, target: Target, config: WgmmaChainConfig) -> bool:
    return spare_registers(layers, target, config) >= config.tile_hidden * layers.element_bytes // 8


@lru_cache(maxsize=256)
def layout_of(layers: Layers, target: Target, config: WgmmaChainConfig, has_one_round: bool) -> Layout | None:
    """Each pipeline starts as shallow as it can be, and they then deepen in the order of their need."""
    channels, filters, chunks = layers.first.c, tile_n(layers), ceil_div(layers.hidden, config.tile_hidden)

    def room(stages: int, rows: int, columns: int) -> int:
        return room_for(stages, rows, columns, row_bytes(layers, columns), layers.element_bytes)

    def fitting(pixels: int, expand: int, project: int, hidden: int) -> Layout | None:
        sizes = (
            max(room(pixels, config.tile_m, each) for each in (channels, filters)),
            room(expand, config.tile_hidden, channels),
            room(project, filters, config.tile_hidden) if layers.projection else 0,
            room(hidden, config.tile_m, config.tile_hidden) if layers.stores_hidden or lead else 0,
            4 * len(layers.first.operands) * chunks * config.tile_hidden,
            4 * len(layers.last.operands) * filters if layers.projection else 0,
            4 * len(lead.operands) * lead_filters(layers) if lead else 0,
        )
        layout = Layout(pixels, expand, project, hidden, *accumulate(sizes))
        return layout if layout.size_bytes <= target.shared_bytes_per_block else None

    lead = layers.lead
    kept = {"expand": lead_k_tiles(layers, config) + chunks, "project": chunks} if config.keep_weights else {}
    depths = {"pixels": 1, "expand": 2, "project": 2, "hidden": 2 if layers.residuals or lead else 1} | kept
    order: list[tuple[str, ...]]
    if lead:  # it loads no pixels ahead, and all its loads pass through two pipelines
        wanted = {"pixels": 2, "expand": _MOST_STAGES, "project": 3, "hidden": _MOST_STAGES}
        order = [*[("hidden",), ("expand",)] * _MOST_STAGES, ("project",), ("pixels",)]
    else:
        wanted = {"pixels": 2 if has_one_round else 3, "expand": 4, "project": 4}
        wanted["hidden"] = _MOST_RESIDUAL_STAGES if layers.residuals else 1
        hidden, pixels, weights = ("hidden",), ("pixels",), ("expand", "project")
        order = [hidden, pixels, hidden, pixels, weights, hidden, hidden, weights]
    for names in order:
        deeper = {name: depths[name] + 1 for name in names if name not in kept and depths[name] < wanted[name]}
        depths |= deeper if fitting(**depths | deeper) else {}
    return fitting(**depths)
