"""The host side of pooled.cuh."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import Any

from convsmith.kernels.codegen import conv_config
from convsmith.kernels.direct import output_tile
from convsmith.kernels.direct.mainloop import DirectFamily, Traits
from convsmith.kernels.direct.smem_tile import RowSmemTile
from convsmith.kernels.direct.stem import layout
from convsmith.kernels.direct.stem.fprop import Stem, StemConfig
from convsmith.kernels.direct.stem.layout import FILTER_TILES, STRIP
from convsmith.kernels.epilogue.cost import instructions
from convsmith.kernels.family import Family, Pins
from convsmith.program import parameters as fields
from convsmith.program.program import Program
from convsmith.spec.conv import Axis, FpropProblem
from convsmith.spec.fused import FusedProblem
from convsmith.spec.target import SCHEDULERS_PER_SM, Target

_STRIDE = 2


class _PoolingStem(Stem):
    """For one pool. It takes the convolution as `_restated` gives it."""

    def __init__(self, height: Axis, width: Axis) -> None:
        self._height, self._width = height, width
        self._step_w = STRIP - _STRIDE * (width.taps - _STRIDE)  # from strip to strip

    def _step_h(self, warp_h: int) -> int:
        return warp_h - (self._height.taps - _STRIDE)

    def proposals(self, problem: FpropProblem, target: Target, pins: Pins) -> Iterator[StemConfig]:
        height, width = output_tile.lattices(problem)
        prefetch, rows = output_tile.usually_prefetches(problem, target), []
        heights = (self._height.taps + _STRIDE * more for more in range(3))
        for tile_n, warp_h, warps in product(layout.filter_tiles(problem), heights, (4, 8)):
            step_h = self._step_h(warp_h)
            widths = sorted({*width.sides(self._step_w, (1, 2, 4, 8)), *width.sides(4 * self._step_w, (1,))})
            for tile_h, tile_w in product(height.sides(step_h, (1, 2, 4)), widths):
                if tile_h // step_h * (tile_w // self._step_w) <= 4 * warps:
                    config = StemConfig(tile_h, tile_w, 1, tile_n, warp_h, warps, "once", prefetch)
                    rows += self.scheduled(problem, target, config)
        return map(StemConfig._make, pins.applied(StemConfig._fields, rows))

    def why_config_unsupported(self, problem: FpropProblem, target: Target, config: StemConfig) -> str | None:
        step_h = self._step_h(config.warp_h)
        if config.tile_n not in FILTER_TILES or config.tile_g > 1:
            return f"tile_n must be one of {', '.join(map(str, FILTER_TILES))}, and tile_g must be 1"
        if step_h < _STRIDE or step_h % _STRIDE or config.tile_h % step_h or config.tile_w % self._step_w:
            return "a strip must hold whole windows of the pool, and a tile whole strips"
        (patch,), size = self.traits(problem, target, config).smem_tiles, problem.input.dtype.size_bytes
        if isinstance(patch, RowSmemTile) and config.tile_w * problem.width.stride * patch.pixel_bytes % (
            patch.vector * size
        ):
            return "the patches of all tiles must be aligned alike"
        return DirectFamily.why_config_unsupported(self, problem, target, config)

    def plane_traits(self, problem: FpropProblem, target: Target, config: StemConfig) -> Traits:
        """Its products and its registers are those of as many plain strips."""
        down, across = config.tile_h // self._step_h(config.warp_h), config.tile_w // self._step_w
        plain = super().plane_traits(
            problem, target, config._replace(tile_h=down * config.warp_h, tile_w=across * STRIP)
        )
        overlap_h, overlap_w = config.warp_h - self._step_h(config.warp_h), STRIP - self._step_w
        # For each lane's two columns of one filter, in all the tile's strips:
        filters, outputs = down * across * config.tile_n // 4, self._step_h(config.warp_h) // _STRIDE
        shuffles = outputs * (self._width.taps - 1)
        epilogues = outputs if problem.commutes_with_maxima else 2 * config.warp_h
        arithmetic = epilogues * instructions(problem.epilogue) + outputs * (2 * self._height.taps + self._width.taps)
        stored = outputs / (2 * config.warp_h)
        return plain._replace(
            smem_tiles=(layout.patch(problem, config.tile_h + overlap_h, config.tile_w + overlap_w, 1),),
            multiply_clocks=plain.multiply_clocks + filters * (arithmetic + shuffles) / SCHEDULERS_PER_SM,
            wavefronts=plain.wavefronts + filters * shuffles,
            stores=plain.stores * stored,
            stored_sectors=plain.stored_sectors * stored,
        )

    def kernel(self, problem: FpropProblem, target: Target, config: StemConfig) -> tuple[FpropProblem, dict[str, Any]]:
        (seen, kernel), height, width = super().kernel(problem, target, config), self._height, self._width
        window = {"POOL_R": height.taps, "POOL_S": width.taps, "POOL_TOP": height.before, "POOL_LEFT": width.before}
        sides = {"pool_h": fields.integer(height.size), "pool_w": fields.integer(width.size)}
        return seen, kernel | {
            "name": f"{kernel['name']}_pooled",
            "header": "direct/stem/pooled.cuh",
            "constants": kernel["constants"]
            | window
            | {"Y_PIXEL_VECTOR": 1, "POOLS_FIRST": problem.commutes_with_maxima},
            "parameters": kernel["parameters"] | sides,
        }


@lru_cache(maxsize=64)
def _restated(problem: FusedProblem) -> tuple[_PoolingStem, FpropProblem]:
    """The convolution gets two outputs along each axis for each of the pool's, from the start of the pool's padding."""
    conv, pool = problem.conv, problem.pool
    assert pool is not None
    axes = tuple(
        replace(own, before=own.before + pooled.before * own.stride).with_outputs(_STRIDE * pooled.outputs)
        for own, pooled in zip(conv.axes, pool.axes, strict=True)
    )
    operands = tuple(replace(operand, shape=pool.result.shape) for operand in conv.operands)
    return _PoolingStem(*pool.axes), replace(conv, axes=axes, output=pool.result, operands=operands)


class PooledStem(Family[FusedProblem, StemConfig]):
    name = "stem"
    config_type = StemConfig

    def why_unsupported(self, problem: FusedProblem, target: Target) -> str | None:
        conv, pool = problem.conv, problem.pool
        if pool is None or problem.further_tensors or problem.prologue or problem.reduction:
            return "it runs one layer and a max pool"
        if any(axis.stride != _STRIDE or axis.taps not in (2, 3) for axis in pool.axes):
            return f"the pool's stride must be {_STRIDE}, and its window 2 or 3"
        if conv.groups > 1 or conv.transposed or conv.has_depth or any(axis.dilation > 1 for axis in conv.axes):
            return "the layer must have two axes and one group, and no dilation"
        if conv_config.pixel_operands(conv):
            return "an epilogue operand varies by pixel"
        family, seen = _restated(problem)
        return family.why_unsupported(seen, target)

    def proposals(self, problem: FusedProblem, target: Target, pins: Pins) -> Iterator[StemConfig]:
        family, seen = _restated(problem)
        return family.proposals(seen, target, pins)

    def why_config_unsupported(self, problem: FusedProblem, target: Target, config: StemConfig) -> str | None:
        family, seen = _restated(problem)
        return family.why_config_unsupported(seen, target, config)

    def estimate(self, problem: FusedProblem, target: Target, config: StemConfig) -> float:
        family, seen = _restated(problem)
        return family.estimate(seen, target, config)

    def approach(self, config: StemConfig) -> object:
        return config.schedule

    def design(self, config: StemConfig) -> object:
        return config._replace(tile_h=0, tile_w=0)

    def build(self, problem: FusedProblem, target: Target, config: StemConfig) -> Program:
        family, seen = _restated(problem)
        return Program.of(problem, family.build(seen, target, config).launches)
