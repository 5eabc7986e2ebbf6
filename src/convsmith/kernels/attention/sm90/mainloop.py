"""The host side of mainloop.cuh: the wgmma family of attention."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from convsmith.kernels.attention import cost, tile
from convsmith.kernels.attention.sm90 import maps
from convsmith.kernels.attention.tile import FRAGMENT_ROWS, Tile
from convsmith.kernels.family import Family, Pins
from convsmith.kernels.gemm.sm90 import back_to_back
from convsmith.kernels.gemm.sm90.back_to_back import (
    MAX_N,
    REGISTERS_AFTER_EXCHANGE,
    STAGE_BARRIER_BYTES,
    WARPGROUP_ROWS,
)
from convsmith.kernels.gemm.sm90.wgmma_ptx import wgmma_from_registers_wrapper, wgmma_wrapper
from convsmith.program import parameters as fields
from convsmith.program.program import Program
from convsmith.spec.attention import KEY, QUERY, VALUE, AttentionProblem
from convsmith.spec.sizes import round_up
from convsmith.spec.target import Feature, Target

_OTHER_REGISTERS = 32
# The stages of queries, and those of keys and of values, the best first.
_DEPTHS = ((2, 3), (2, 2), (1, 2))
_OPERANDS = {QUERY: "query", KEY: "key", VALUE: "value"}


class WgmmaAttentionConfig(NamedTuple):
    warpgroups: int  # each takes 64 queries
    tile_keys: int
    tile_values: int
    blocks_per_sm: int
    pingpong: bool


class _Layout(NamedTuple):
    """Of shared memory. Offsets count bytes."""

    query_stages: int
    key_stages: int
    key_offset: int
    value_offset: int
    staging_offset: int
    barrier_offset: int
    size_bytes: int


def _tile(config: WgmmaAttentionConfig) -> Tile:
    return Tile(WARPGROUP_ROWS * config.warpgroups, config.tile_keys, config.tile_values)


def _layout(problem: AttentionProblem, target: Target, config: WgmmaAttentionConfig) -> _Layout | None:
    """The deepest that fits."""

    def room(stages: int, rows: int, columns: int) -> int:
        return back_to_back.room_for(stages, rows, columns, maps.row_bytes(columns))

    sizes = _tile(config)
    for query_stages, key_stages in _DEPTHS:
        keys = room(query_stages, sizes.queries, problem.width)
        values = keys + room(key_stages, sizes.keys, problem.width)
        staging = values + room(key_stages, sizes.keys, sizes.values)
        barriers = staging + 4 * config.warpgroups * FRAGMENT_ROWS * sizes.staging_pitch(problem)
        end = barriers + STAGE_BARRIER_BYTES * (query_stages + 2 * key_stages)
        if end <= target.shared_bytes_for(config.blocks_per_sm):
            return _Layout(query_stages, key_stages, keys, values, staging, barriers, end)
    return None


def _exchanged_registers(config: WgmmaAttentionConfig) -> tuple[int, int]:
    return REGISTERS_AFTER_EXCHANGE.get(config.warpgroups, (0, 0)) if config.blocks_per_sm == 1 else (0, 0)


def _threads(config: WgmmaAttentionConfig) -> int:
    return 128 * config.warpgroups + (128 if any(_exchanged_registers(config)) else 32)


def _needed_registers(problem: AttentionProblem, config: WgmmaAttentionConfig) -> int:
    """In the mainloop, the next scores, the previous weights and the results are all live."""
    scores, weights, results = config.tile_keys // 2, config.tile_keys // 4, config.tile_values // 2
    live = max(scores, weights + results) if _tile(config).is_one_key_tile(problem) else scores + weights + results
    return live + _OTHER_REGISTERS + tile.mask_registers(problem)


class WgmmaAttention(Family[AttentionProblem, WgmmaAttentionConfig]):
    name = "wgmma"
    config_type = WgmmaAttentionConfig

    def why_unsupported(self, problem: AttentionProblem, target: Target) -> str | None:
        if not target.has(Feature.WGMMA):
            return f"{target.arch} has no wgmma"
        if problem.query.dtype.size_bytes > 2:
            return f"its tensor cores would round {problem.query.dtype}"
        for index, name in _OPERANDS.items():
            if isinstance(reason := maps.axes_of(problem.tensors[index]), str):
                return f"the {name} {reason}"
        return tile.why_unsupported(problem)

    def proposals(self, problem: AttentionProblem, target: Target, pins: Pins) -> Iterator[WgmmaAttentionConfig]:
        sizes = product(
            pins.among("tile_keys", tile.even_sizes(problem.keys, (128, 256, 192, 160, 96, 64, 48, 32), 16)),
            pins.among("tile_values", tile.even_sizes(problem.value_width, (256, 128), 8)),
        )
        blocks = pins.applied(("warpgroups", "blocks_per_sm"), ((2, 1), (3, 1), (1, 1), (1, 2), (1, 3), (1, 4), (2, 2)))
        for (tile_keys, tile_values), (warpgroups, blocks_per_sm) in product(sizes, blocks):
            for pingpong in pins.among("pingpong", (True, False) if warpgroups > 1 else (False,)):
                yield WgmmaAttentionConfig(warpgroups, tile_keys, tile_values, blocks_per_sm, pingpong)

    def why_config_unsupported(
        self, problem: AttentionProblem, target: Target, config: WgmmaAttentionConfig
    ) -> str | None:
        if config.warpgroups > 3 or (config.pingpong and config.warpgroups == 1):
            return "a block has 1 to 3 consumer warpgroups, and pingpong needs at least 2"
        if config.tile_keys % 16 or config.tile_values % 8 or max(config.tile_keys, config.tile_values) > MAX_N:
            return f"tile_keys must be a multiple of 16, and tile_values of 8, both up to {MAX_N}"
        # ptxas requires each wgmma by itself to fit the registers that a thread starts with.
        at_entry = target.registers_for(config.blocks_per_sm, _threads(config))
        widest = max(config.tile_keys, config.tile_values) // 2 + _OTHER_REGISTERS
        if widest > at_entry or _needed_registers(problem, config) > (_exchanged_registers(config)[1] or at_entry):
            return "the tile does not fit the registers"
        if _layout(problem, target, config) is None:
            return "the stages do not fit shared memory"
        return _tile(config).why_unsupported(problem)

    def approach(self, config: WgmmaAttentionConfig) -> object:
        return config.warpgroups

    def estimate(self, problem: AttentionProblem, target: Target, config: WgmmaAttentionConfig) -> float:
        width = round_up(problem.width, 16)
        elements = WARPGROUP_ROWS * width + config.tile_keys * (width + config.tile_values)
        block = cost.Block(
            _tile(config),
            4 * config.warpgroups,
            config.blocks_per_sm,
            target.rates.tensor_macs,
            2 * elements * config.warpgroups,
            unordered=not config.pingpong,
        )
        return cost.estimate(problem, target, "wgmma_attention", block)

    def build(self, problem: AttentionProblem, target: Target, config: WgmmaAttentionConfig) -> Program:
        sizes, layout, element = _tile(config), _layout(problem, target, config), problem.query.dtype
        operands = (maps.axes_of(problem.tensors[index]) for index in _OPERANDS)
        query, key, value = (axes for axes in operands if isinstance(axes, maps.Axes))
        assert layout is not None
        blocks = min(sizes.count(problem), target.sm_count * config.blocks_per_sm)
        return tile.program(
            self.name,
            config,
            problem,
            target,
            sizes,
            header="attention/sm90/mainloop.cuh",
            coordinates=[*query.head_steps, *key.head_steps, *value.head_steps],
            constants={
                **back_to_back.constants(config.warpgroups, config.pingpong, _exchanged_registers(config)),
                "KEY_ROW_BYTES": maps.row_bytes(problem.width),
                "VALUE_ROW_BYTES": maps.row_bytes(sizes.values),
                "QUERY_STAGES": layout.query_stages,
                "KEY_STAGES": layout.key_stages,
                "KEY_OFFSET": layout.key_offset,
                "VALUE_OFFSET": layout.value_offset,
                "STAGING_OFFSET": layout.staging_offset,
                "BARRIER_OFFSET": layout.barrier_offset,
                "QUERY_AXIS": query.token_axis,
                "KEY_AXIS": key.token_axis,
                "VALUE_AXIS": value.token_axis,
            },
            parameters={
                "query_map": fields.mapped(query.map(QUERY, sizes.queries, problem.width)),
                "key_map": fields.mapped(key.map(KEY, sizes.keys, problem.width)),
                "value_map": fields.mapped(value.map(VALUE, sizes.keys, sizes.values)),
            },
            wrappers=wgmma_wrapper(element, element, sizes.keys, False, False)
            + wgmma_from_registers_wrapper(element, element, sizes.values, b_transposed=True),
            blocks=blocks,
            threads=_threads(config),
            blocks_per_sm=config.blocks_per_sm,
            shared_bytes=target.shared_bytes_to_spread(blocks, layout.size_bytes),
        )
