"""The host side of fused.cuh and statistics.cuh. Its configs are those of plain fprop."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import cycle

from convsmith.kernels.codegen.conv_config import pixel_operands
from convsmith.kernels.costs import costs_of
from convsmith.kernels.elementwise.gathering import HALVES, Gathering, followed_by, gathering_of, partial_arrays
from convsmith.kernels.elementwise.reduce import parts_us
from convsmith.kernels.elementwise.split_reduction import Split, after_gathering
from convsmith.kernels.elementwise.summands import Summands
from convsmith.kernels.epilogue import epilogue
from convsmith.kernels.epilogue.cost import instructions
from convsmith.kernels.family import Family, Pins
from convsmith.kernels.gemm.sm90 import cost, prologue
from convsmith.kernels.gemm.sm90.config import FpropTraits, Fusion, WgmmaConfig
from convsmith.kernels.gemm.sm90.fprop import Wgmma, traits_of
from convsmith.kernels.gemm.tma import conv_maps
from convsmith.program import parameters as fields
from convsmith.program.address import Address
from convsmith.program.program import Program
from convsmith.spec.conv import INPUT, FpropProblem
from convsmith.spec.fused import FusedProblem, MaxPool
from convsmith.spec.sizes import ceil_div
from convsmith.spec.target import Target

_PLAIN = Wgmma()
_PROLOGUE_RUN_BYTES = 8
_LARGEST_PROLOGUE_PATCH_BYTES = 63 * 1024  # see PatchPrologue


def _summands(problem: FusedProblem) -> Summands | None:
    return gathering.summands if isinstance(gathering := gathering_of(problem), Gathering) else None


def _gathers_rows(problem: FusedProblem) -> bool:
    return isinstance(gathering := gathering_of(problem), Gathering) and gathering.span == "row"


@lru_cache(maxsize=256)
def _layer(problem: FusedProblem) -> FpropProblem:
    """The convolution as the kernel sees it. The store loads the summands' operands together with the epilogue's."""
    conv, summands = problem.conv, _summands(problem)
    if problem.pool:  # only the strides are the pool's
        return replace(conv, output=replace(problem.pool.result, shape=conv.output.shape))
    return replace(conv, operands=conv.operands + summands.operands) if summands else conv


@lru_cache(maxsize=256)
def _fusion(problem: FusedProblem) -> Fusion:
    fusion = prologue.fusion(problem.prologue) if problem.prologue else Fusion(pools=problem.pool is not None)
    if isinstance(gathering := gathering_of(problem), Gathering):
        fusion = fusion._replace(
            statistics_instructions=1 + len(gathering.arrays), gathers_rows=gathering.span == "row"
        )
    if summands := _summands(problem):
        by_channel = sum(not epilogue.varies_by_pixel(each) for each in summands.operands)
        count = instructions(summands.expression) + len(summands.operands) - by_channel
        return fusion._replace(summand_instructions=count, summand_operands=by_channel)
    return fusion


def _traits(problem: FusedProblem, target: Target, config: WgmmaConfig) -> FpropTraits:
    return traits_of(_layer(problem), target, config, problem.prologue is not None)


def _loads(problem: FusedProblem) -> tuple[str, ...]:
    """A patch lies in one image, which statistics need, so it is worth considering even for a 1x1 filter."""
    conv = problem.conv
    if _gathers_rows(problem):
        return () if problem.history or (problem.prologue and conv.padded) else ("im2col",)
    if problem.prologue and conv.taps > conv.depth.taps:
        halos = ("patch",) if problem.reduction else ("patch", "row")
        return tuple(load for load in halos if not conv_maps.why_patch_unsupported(conv, load))
    if problem.prologue or problem.second_input:
        return () if problem.prologue and conv.padded else ("im2col",)
    return ("patch",) if problem.history or problem.pool else ("im2col", "patch")


def _slices(conv: FpropProblem, config: WgmmaConfig, traits: FpropTraits, gathering: Gathering) -> int:
    """Counts the partial sums of one row or one image. Without patches, a batch that is reduced as one counts whole."""
    if gathering.span == "row":
        return ceil_div(conv.k, 64)
    if traits.patch:
        return conv.depth.outputs * traits.patches_down * traits.patches_across * traits.parts_m
    if (images := conv.output.shape[0]) == 1 or gathering.span == "batch":
        return ceil_div(conv.pixels, config.tile_m) * traits.parts_m
    return conv.pixels // images // traits.warpgroup_m


def _rest(problem: FusedProblem, target: Target, config: WgmmaConfig) -> Split | None:
    """The launches of the reduction that follow the convolution."""
    if not (problem.reduction and isinstance(gathering := gathering_of(problem), Gathering)):
        return None
    conv, traits = problem.conv, _traits(problem, target, config)
    slices = _slices(conv, config, traits, gathering)
    slices *= conv.output.shape[0] if gathering.span == "batch" and traits.patch else 1
    return after_gathering(problem.reduction, gathering.axes, slices)


def _why_pool_unsupported(problem: FusedProblem, pool: MaxPool) -> str | None:
    if problem.further_tensors or problem.prologue or problem.reduction or pixel_operands(problem.conv):
        return "it takes a pool only after a layer with a plain input, whose operands vary by channel"
    is_plain = all(
        (axis.taps, axis.stride, axis.before, axis.outputs) == (2, 2, 0, axis.size // 2) for axis in pool.axes
    )
    return (
        None if is_plain and not problem.conv.has_depth else "the pool's windows must be 2x2, side by side, and whole"
    )


class WgmmaFused(Family[FusedProblem, WgmmaConfig]):
    name = "wgmma"
    config_type = WgmmaConfig
    proposes_for_open_sizes = True

    def why_unsupported(self, problem: FusedProblem, target: Target) -> str | None:
        conv = problem.conv
        if problem.earlier:
            return "it runs one layer"
        if problem.pool:
            return _why_pool_unsupported(problem, problem.pool) or _PLAIN.why_unsupported(_layer(problem), target)
        if conv.groups > 1:
            return "it fuses into layers with one group"
        if conv.input.dtype not in HALVES and (problem.reduction or not problem.second_input):
            return "a prologue, a history and statistics need 16-bit floats"
        if second := problem.second_input:
            count, tile_k = second.array.shape[1], conv_maps.tile_k(conv)
            if any(each % tile_k for each in (conv.c, second.first_channel, count)):
                return f"each part of the input must be a multiple of {tile_k} channels"
            if reason := conv_maps.why_im2col_unsupported(conv.with_tensor(INPUT, second.array)):
                return f"TMA cannot load the second input: {reason}"
            if conv.folds_border:
                return "a second input is padded with zeros only"
        if not _loads(problem):
            return "a prologue needs a patch, or a 1x1 filter without padding"
        if problem.history and (reason := conv_maps.why_unsupported(problem.history, conv.c)):
            return f"the history {reason}"
        return (
            gathering if isinstance(gathering := gathering_of(problem), str) else _PLAIN.why_unsupported(conv, target)
        )

    def proposals(self, problem: FusedProblem, target: Target, pins: Pins) -> Iterator[WgmmaConfig]:
        for load in pins.among("load", _loads(problem)):
            fixed = {"load": load} | ({"split_k": 1} if problem.reduction else {})
            fixed |= {"split_k": 1, "store": "threads"} if problem.pool else {}
            yield from _PLAIN.proposals(_layer(problem), target, Pins(fixed | pins))

    def why_config_unsupported(self, problem: FusedProblem, target: Target, config: WgmmaConfig) -> str | None:
        conv = _layer(problem)
        if config.load not in _loads(problem):
            return f"here the load must be {' or '.join(_loads(problem))}"
        if problem.reduction and config.store == "staged":
            return "the staged store gathers no statistics"
        if problem.pool and config.store != "threads":
            return "the threads store a pool's results"
        if _gathers_rows(problem) and config.store != "tma":
            return "only the TMA store gathers the statistics of rows"
        if reason := _PLAIN.why_config_unsupported(conv, target, config, _fusion(problem)):
            return reason
        images, traits = conv.output.shape[0], _traits(problem, target, config)
        threads = 128 * traits.warpgroups // traits.consumers
        rows = ceil_div(config.tile_m * traits.loads.row_bytes, _PROLOGUE_RUN_BYTES * threads)
        if traits.loads.transform == "prologue":
            if traits.pixel_bytes > _LARGEST_PROLOGUE_PATCH_BYTES:
                return "the patch is too large for a prologue"
        elif rows > conv.pixels // images and any(map(epilogue.varies_by_pixel, problem.prologue_operands)):
            return "a thread's rows would be of more than two images"
        by_image = isinstance(gathering := gathering_of(problem), Gathering) and gathering.span == "image"
        straddles = by_image and config.load == "im2col" and images != 1 and conv.pixels // images % traits.warpgroup_m
        return "a warpgroup's pixels would not all be of one image" if straddles else None

    def variants(self, config: WgmmaConfig) -> list[WgmmaConfig]:
        return _PLAIN.variants(config)

    def approach(self, config: WgmmaConfig) -> object:
        return _PLAIN.approach(config)

    def estimate(self, problem: FusedProblem, target: Target, config: WgmmaConfig) -> float:
        conv, rest = _layer(problem), _rest(problem, target, config)
        own_us = cost.estimate_fprop(conv, target, config, _traits(problem, target, config), _fusion(problem))
        factor = costs_of(target, "wgmma_fusion", cost.FusionCosts).row_combining if _gathers_rows(problem) else 1
        return own_us + (factor * parts_us(rest.parts, target) if rest else 0)

    def build(self, problem: FusedProblem, target: Target, config: WgmmaConfig) -> Program:
        conv, rest, gathering = _layer(problem), _rest(problem, target, config), gathering_of(problem)
        traits = _traits(problem, target, config)
        scalar_count, functor, moves = problem.conv_scalar_count, "", {}
        if problem.reduction and (summands := _summands(problem)):
            scalar_count += problem.reduction.expression.scalar_count
            moves = dict(enumerate(map(Address, summands.tensor_indices), len(problem.conv.tensors)))
            for name, term in zip(("FirstSummand", "SecondSummand"), cycle(summands.expression.results), strict=False):
                spec = replace(conv.epilogue_spec, expression=summands.expression._replace(outputs=(term,)))
                functor += epilogue.functor(spec, conv.k, name)
        parameters = {"scalars": fields.scalars(scalar_count, conv.epilogue_spec.compute_type)}
        if problem.prologue:
            parameters |= prologue.parameters(problem.prologue, len(conv.tensors))
            functor = prologue.functor(problem.prologue, conv)
        if history := problem.history:
            patch = (traits.patch_width, traits.patch_height)
            recipe = conv_maps.patch_map(conv.with_tensor(INPUT, history), *patch, buffer=len(conv.tensors))
            parameters |= {"history_map": fields.mapped(recipe), "history_planes": fields.integer(history.shape[2])}
        channels = {}
        if second := problem.second_input:
            recipe = conv_maps.im2col_map(conv.with_tensor(INPUT, second.array), config.tile_m, len(conv.tensors))
            parameters["second_map"] = fields.mapped(recipe)
            channels = {
                "SECOND_BEGIN": second.first_channel,
                "SECOND_END": second.first_channel + second.array.shape[1],
            }
        if rest and isinstance(gathering, Gathering):
            parameters["slices"] = fields.divisor(_slices(conv, config, traits, gathering))
            parameters |= partial_arrays(problem, rest)
        tiled_pixels = traits.tiles // ceil_div(conv.k, config.tile_n) * config.tile_m
        constants = {
            "HAS_PROLOGUE": problem.prologue is not None,
            "HAS_POOL": problem.pool is not None,
            "POOLS_FIRST": conv.commutes_with_maxima,
            "HAS_SUMMANDS": _summands(problem) is not None,
            **channels,
            "FIRST_PROLOGUE_SCALAR": conv.epilogue.scalar_count,
            "GATHERS_SUM": "slice_sums" in parameters,
            "GATHERS_SQUARES": "slice_squares" in parameters,
            "GATHERS_ROWS": _gathers_rows(problem),
            "GATHERS_MOMENTS": "slice_terms" in parameters,
            "WHOLE_BATCH": isinstance(gathering, Gathering) and gathering.span == "batch",
            "WHOLE_TILES": rest is not None and tiled_pixels == conv.pixels,
        }
        launch = _PLAIN.launch(conv, target, config, "fused", constants, parameters, functor)
        return followed_by(problem, target, launch.relocated(moves), rest)
