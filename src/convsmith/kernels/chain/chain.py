"""The host side of chain.cuh: the family's configs and its launch."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from convsmith.kernels.chain import cost
from convsmith.kernels.chain.config import (
    CHUNK,
    MMA_M,
    ChainConfig,
    Traits,
    blocks_for_each_channel_tile,
    can_wrap,
    resident_blocks,
    traits_of,
    whole_windows,
)
from convsmith.kernels.chain.layers import Layers, checked_layers, constant_tensors, layers_of
from convsmith.kernels.codegen import conv_config
from convsmith.kernels.codegen.source import Code, Constants, assemble
from convsmith.kernels.core import pdl, warp_mma
from convsmith.kernels.direct.output_tile import HELD_WORDS, MAX_TILES
from convsmith.kernels.elementwise.gathering import Gathering, followed_by, gathering_of, partial_arrays
from convsmith.kernels.elementwise.reduce import parts_us
from convsmith.kernels.elementwise.split_reduction import Split, after_gathering
from convsmith.kernels.epilogue import epilogue
from convsmith.kernels.family import Family, Pins
from convsmith.program import parameters as fields
from convsmith.program.launch import KernelSpec
from convsmith.program.parameters import Field, ParameterBlock
from convsmith.program.program import Program
from convsmith.spec.conv import INPUT, FpropProblem
from convsmith.spec.dtype import DType
from convsmith.spec.epilogue import EpilogueSpec
from convsmith.spec.expression import Expression
from convsmith.spec.fused import FusedProblem
from convsmith.spec.sizes import ceil_div, largest, round_up
from convsmith.spec.target import Feature, Target
from convsmith.spec.tensor import TensorSpec

# What is proposed: the rows of a tile, the warps that share one, and without a projection the chunks of a block.
_HEIGHTS, _SPLITS, _BLOCK_CHUNKS = (1, 2, 3, 4, 5, 6, 7, 8), (1, 2, 3, 4, 6, 8), (2, 3, 4, 6, 8, 12)
_MAX_WARPS, _MAX_GRID_Y = 16, 2**16 - 1
_FIRST_TO_CONVERT_FLOAT8 = 89
_MOST_UNROLLED_FMAS = 2400  # in one chunk, so that its loop stays in the instruction cache


def _vector(tensor: TensorSpec) -> int:
    return tensor.vector_width(1, tensor.shape[1])


def _rest(problem: FusedProblem, traits: Traits) -> Split | None:
    """The launches of the reduction that follow the chain."""
    if not (problem.reduction and isinstance(gathering := gathering_of(problem), Gathering)):
        return None
    slices = traits.tiles if gathering.span == "batch" else traits.tiles_down * traits.tiles_across
    return after_gathering(problem.reduction, gathering.axes, slices)


def _widths(layers: Layers) -> Iterator[int]:
    for mmas_m in (1, 2) if layers.depthwise else (1, 2, 3, 4):
        usual = whole_windows(layers, mmas_m)
        yield usual
        if layers.width.outputs > usual and can_wrap(layers, mmas_m):
            yield layers.width.outputs
        if layers.width.outputs <= usual:
            return


class Chain(Family[FusedProblem, ChainConfig]):
    name = "chain"
    config_type = ChainConfig

    def why_unsupported(self, problem: FusedProblem, target: Target) -> str | None:
        if isinstance(layers := layers_of(problem), str):
            return layers
        if layers.first.input.dtype is DType.float8_e4m3fn and target.capability < _FIRST_TO_CONVERT_FLOAT8:
            return f"{target.arch} has no instructions that convert float8"
        if layers.last.output.dtype is DType.int32:
            return "its float32 arithmetic would round a result of int32"
        return "it takes no leading dense layer" if layers.lead else warp_mma.why_unsupported(layers.first, target)

    def proposals(self, problem: FusedProblem, target: Target, pins: Pins) -> Iterator[ChainConfig]:
        """Each height is the least that covers the image with its number of tiles, and likewise for the channels."""
        layers = checked_layers(problem)
        rows, chunks = layers.height.outputs, ceil_div(layers.hidden, CHUNK)
        heights = {ceil_div(rows, ceil_div(rows, each)) for each in _HEIGHTS} if layers.depthwise else {1}
        parts = {chunks} if layers.projection else {ceil_div(chunks, ceil_div(chunks, n)) for n in _BLOCK_CHUNKS}
        configs = []
        for tile_h, tile_w, part in product(sorted(heights), _widths(layers), sorted(parts)):
            for split in sorted({ceil_div(part, ceil_div(part, each)) for each in _SPLITS}):
                for warps in sorted({max(each // split, 1) * split for each in (4, 8)}):
                    configs.append(ChainConfig(tile_h, tile_w, part * CHUNK, split, warps))
        return (ChainConfig(*row) for row in pins.applied(ChainConfig._fields, configs))

    def why_config_unsupported(self, problem: FusedProblem, target: Target, config: ChainConfig) -> str | None:
        layers = checked_layers(problem)
        if config.warps % config.split or config.warps > _MAX_WARPS or config.warps // config.split > 15:
            return f"warps must be a multiple of split, up to {_MAX_WARPS} in all and 15 teams"
        if config.tile_hidden % CHUNK or (layers.projection and config.tile_hidden != round_up(layers.hidden, CHUNK)):
            return f"tile_hidden must be a multiple of {CHUNK}, and before a projection it must be all the channels"
        if not layers.depthwise and config.tile_h > 1:
            return "without a depthwise layer, a tile is one row"
        traits = traits_of(layers, config)
        if config.tile_w > whole_windows(layers, traits.mmas_m) and not (
            layers.width.outputs <= config.tile_w and can_wrap(layers, traits.mmas_m)
        ):
            return f"a tile of {MMA_M * traits.mmas_m} pixels has no room for the halo of {config.tile_w} outputs"
        if layers.depthwise and 8 * config.tile_h * traits.mmas_m * layers.depthwise.taps > _MOST_UNROLLED_FMAS:
            return "the tile is too large to unroll"
        if largest(traits.tiles) > MAX_TILES or traits.channel_tiles > _MAX_GRID_Y:
            return "there are too many tiles for one launch"
        if traits.shared_bytes > target.shared_bytes_per_block:
            return f"the weights and patches do not fit the shared memory of {target.arch}"
        return None if resident_blocks(target, config, traits) else "the tile does not fit the registers"

    def estimate(self, problem: FusedProblem, target: Target, config: ChainConfig) -> float:
        traits = traits_of(layers := checked_layers(problem), config)
        rest_us = parts_us(rest.parts, target) if (rest := _rest(problem, traits)) else 0
        return cost.estimate(layers, target, config, traits, problem.traffic_bytes) + rest_us

    def approach(self, config: ChainConfig) -> object:
        return config.split > 1

    def design(self, config: ChainConfig) -> object:
        return config._replace(warps=0)

    def build(self, problem: FusedProblem, target: Target, config: ChainConfig) -> Program:
        traits = traits_of(layers := checked_layers(problem), config)
        rest, last, element = _rest(problem, traits), layers.last, layers.first.input.dtype.cuda_name
        final = last.epilogue_spec if layers.projection else _on_floats(last)
        block = ParameterBlock.of(_parameters(problem, layers, traits) | partial_arrays(problem, rest))
        expand, expand_bias = _inner_epilogue(layers, layers.expansion, "SourceFunction")
        depthwise, depthwise_bias = _inner_epilogue(layers, layers.inner_depthwise, "DepthwiseFunction")
        if prologue := layers.prologue:
            spec = EpilogueSpec(problem.conv.input, prologue.operands, prologue.expression, DType.float32)
            expand = epilogue.functor(spec, layers.hidden, "SourceFunction")
        biases = {"EXPAND_BIAS": expand_bias, "DEPTHWISE_BIAS": depthwise_bias}
        name = f"chain_{element}_{config.tile_h}x{config.tile_w}x{config.tile_hidden}"
        is_wide = any(map(conv_config.needs_wide_offsets, (layers.first, last)))
        source = assemble(
            name=name,
            header="chain/chain.cuh",
            types={
                "Element": element,
                "Weight": last.weight.dtype.cuda_name,
                "HiddenElement": layers.first.output.dtype.cuda_name,
                "ProjectedElement": last.input.dtype.cuda_name,
                **epilogue.types(final),
                "Count": "int",
                "Offset": "i64" if is_wide else "int",
            },
            constants={**_constants(problem, layers, target), **_tile_constants(layers, config, traits), **biases},
            parameters=block,
            threads=32 * config.warps,
            blocks_per_sm=resident_blocks(target, config, traits),
            epilogue=epilogue.functor(final, last.output.shape[1]) + expand + depthwise,
        )
        blocks = blocks_for_each_channel_tile(target, config, traits)
        launch = KernelSpec(
            name,
            self.name,
            config._asdict(),
            source,
            block,
            (blocks, traits.channel_tiles, 1),
            32 * config.warps,
            shared_bytes=target.shared_bytes_to_spread(blocks * traits.channel_tiles, traits.shared_bytes),
            multiply_adds=sum(layer.flops for layer in problem.layers) // 2,
            dependent=target.has(Feature.PDL),
            early_reads=tuple(constant_tensors(problem)),
        )
        return followed_by(problem, target, launch, rest)


def _on_floats(layer: FpropProblem) -> EpilogueSpec:
    """Only the projection hands its epilogue accumulators that may be integers."""
    return replace(layer.epilogue_spec, accumulator_type=DType.float32)


def _inner_epilogue(layers: Layers, layer: FpropProblem | None, name: str) -> tuple[str, int]:
    """The functor and the BIAS of an InnerEpilogue. It does nothing if the layer is absent."""
    spec = _on_floats(layer) if layer else replace(_on_floats(layers.last), operands=(), expression=Expression())
    expression, bias = spec.expression.without_bias()
    if bias is None or layers.element_bytes == 1 or epilogue.varies_by_pixel(spec.operands[bias]):
        expression, bias = spec.expression, -1
    return epilogue.functor(replace(spec, expression=expression), layers.hidden, name), bias


def _parameters(problem: FusedProblem, layers: Layers, traits: Traits) -> dict[str, Field]:
    height, width = layers.height, layers.width
    prologue_strides = [(*each.strides[:2], 0, 0) for each in problem.prologue_operands]
    counts = {
        "n": layers.images,
        "h": height.size,
        "w": width.size,
        "p": height.outputs,
        "q": width.outputs,
        "pad_top": height.before,
        "pad_left": width.before,
        "tiles": traits.tiles,
        "reverse_tiles": 0,
    }
    found = {
        "x": fields.view(INPUT, layers.first.input.strides),
        **epilogue.parameters(layers.last.epilogue_spec, even=False),
        "scalars": fields.scalars(problem.conv_scalar_count, layers.last.epilogue_spec.compute_type),
        "tiles_down": fields.divisor(traits.tiles_down),
        "tiles_across": fields.divisor(traits.tiles_across),
        "source_operands": fields.views(len(problem.conv.tensors), prologue_strides),
        "depthwise_operands": fields.views(0, []),
        **{name: fields.integer(count) for name, count in counts.items()},
    }
    if problem.stores_hidden:
        found["hidden"] = fields.view(problem.hidden_index, layers.first.output.strides)
    roles = (
        (layers.expansion, "expand_weight", "source_operands"),
        (layers.depthwise, "depthwise_weight", "depthwise_operands"),
        (layers.projection, "project_weight", "operands"),
    )
    present = [(layer, weight, operands) for layer, weight, operands in roles if layer]
    for index, (layer, weight, operands) in enumerate(present):
        found[weight] = fields.view(first := problem.weight_index(index), layer.weight.strides)
        if index < len(problem.earlier):
            found[operands] = fields.views(first + 1, [operand.strides for operand in layer.operands])
    return found


def _constants(problem: FusedProblem, layers: Layers, target: Target) -> Constants:
    last, source = layers.last, layers.first.input
    return {
        **epilogue.constants(last.epilogue_spec, last.output.shape[1], even=False),
        **warp_mma.constants(layers.first, target),
        **pdl.constants(target),
        "PRECISION": Code("Precision::full"),
        "CP_ASYNC": target.has(Feature.CP_ASYNC),
        "THROUGH_L1": True,  # chains gain about 6% from this on an H100; the direct families do not gain
        "HELD_WORDS": HELD_WORDS,
        "HAS_FILL": False,
        "HAS_EXPANSION": layers.expansion is not None,
        "HAS_DEPTHWISE": layers.depthwise is not None,
        "HAS_PROJECTION": layers.projection is not None,
        "STORES_HIDDEN": layers.stores_hidden,
        "RESIDUAL": next(iter(layers.residuals), -1),
        "HIDDEN_VECTOR": layers.hidden_vector,
        "GATHERS_SUM": problem.reduction is not None,
        "C": source.shape[1],
        "HIDDEN": layers.hidden,
        "R": layers.height.taps,
        "S": layers.width.taps,
        "STRIDE_H": layers.height.stride,
        "STRIDE_W": layers.width.stride,
        "PADDED": layers.depthwise is not None and layers.depthwise.padded,
        "X_VECTOR": _vector(source),
        "EXPAND_VECTOR": _vector(layers.expansion.weight) if layers.expansion else 1,
        "PROJECT_VECTOR": _vector(layers.projection.weight) if layers.projection else 1,
        "FIRST_SOURCE_SCALAR": problem.first_scalar(0),
        "FIRST_DEPTHWISE_SCALAR": problem.first_scalar(1 if layers.expansion else 0),
    }


def _tile_constants(layers: Layers, config: ChainConfig, traits: Traits) -> Constants:
    return {
        "TILE_H": config.tile_h,
        "TILE_W": config.tile_w,
        "TILE_HIDDEN": config.tile_hidden,
        "TILE_N": layers.projected_filters or config.tile_hidden,
        "MMAS_M": traits.mmas_m,
        "SPLIT": config.split,
        "PATCH_C": traits.patch_c,
        "PIXEL_BYTES": traits.pixel_bytes,
        "PROJECT_PITCH_BYTES": traits.project_pitch_bytes,
        "EXPAND_OFFSET": traits.offsets.expand,
        "TAPS_OFFSET": traits.offsets.taps,
        "PROJECT_OFFSET": traits.offsets.project,
        "EXPAND_OPERANDS_OFFSET": traits.offsets.expand_operands,
        "DEPTHWISE_OPERANDS_OFFSET": traits.offsets.depthwise_operands,
        "TEAMS_OFFSET": traits.offsets.teams,
        "HIDDEN_TILE_OFFSET": traits.hidden_tile_offset,
        "TEAM_BYTES": traits.team_bytes,
    }
