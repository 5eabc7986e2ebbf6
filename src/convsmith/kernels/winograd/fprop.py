"""The host side of the winograd family. The simt family runs one GEMM for each of the 16 transformed points.

The transformed arrays are four times the size of the images. So the batch may run in slices, which reuse one workspace
that stays in L2.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from convsmith.kernels.codegen import conv_config
from convsmith.kernels.core import pdl
from convsmith.kernels.costs import costs_of
from convsmith.kernels.epilogue import epilogue
from convsmith.kernels.family import ConvFamily, Pins
from convsmith.kernels.gemm.multistage.simt import Simt, SimtConfig
from convsmith.kernels.transforms.relayout import Costs
from convsmith.program import parameters as fields
from convsmith.program.address import Address
from convsmith.program.launch import KernelSpec
from convsmith.program.program import Program
from convsmith.spec.conv import INPUT, NO_AXIS, OUTPUT, WEIGHT, Axis, FpropProblem
from convsmith.spec.dtype import DType
from convsmith.spec.sizes import ceil_div, is_open, round_up
from convsmith.spec.target import Feature, Target
from convsmith.spec.tensor import TensorSpec, channels_last

_GEMM = Simt()
_POINTS, _VECTOR, _PLANAR_RUN, _THREADS, _ALIGNMENT_BYTES = 16, 4, 128, 256, 256
_MAX_WORKSPACE_BYTES, _MAX_SLICES, _PROPOSED_SLICINGS = 512 << 20, 64, 3
_UNTIMED_HANDICAP = 100


class WinogradConfig(NamedTuple):
    """The fields before `slices` are the simt GEMM's. They are repeated here so that a user can pin each by name."""

    tile_m: int
    tile_n: int
    tile_k: int
    thread_m: int
    thread_n: int
    split_k: int
    slices: int  # of the batch

    @property
    def gemm(self) -> SimtConfig:
        return SimtConfig(self.tile_m, self.tile_n, self.tile_k, self.thread_m, self.thread_n, self.split_k)


def _tiles(problem: FpropProblem) -> list[int]:
    """The number of 2x2 output tiles down one image, and across it."""
    return [ceil_div(axis.outputs, 2) for axis in problem.axes]


@lru_cache(maxsize=64)
def _slice(problem: FpropProblem, slices: int) -> FpropProblem:
    """The problem of one slice of the batch, with an alignment that holds for every slice."""
    images = problem.input.shape[0] // slices
    first = images if slices > 1 else 0
    parts = (each if index == WEIGHT else each.part(0, first, images)[0] for index, each in enumerate(problem.tensors))
    return problem.with_tensors(list(parts))


@lru_cache(maxsize=64)
def _products(problem: FpropProblem, slices: int) -> FpropProblem:
    """States one slice's GEMMs as a 1x1 layer with a group for each point, and a pixel for each tile."""
    tiles = round_up(math.prod(_tiles(problem), start=problem.input.shape[0] // slices), _VECTOR)

    def points(like: TensorSpec) -> TensorSpec:
        shape = (1, _POINTS * like.shape[1], 1, tiles)
        return TensorSpec.dense(shape, DType.float32, None if like.is_planar else channels_last(4)).canonical()

    weight = TensorSpec.dense((_POINTS * problem.k, problem.c, 1, 1), DType.float32, (2, 3, 1, 0)).canonical()
    axes = (NO_AXIS, Axis(tiles, 1))
    return FpropProblem(points(problem.input), points(problem.output), axes, _POINTS, weight=weight)


def _slicings(problem: FpropProblem) -> list[int]:
    counts = (count for count in range(1, _MAX_SLICES + 1) if problem.input.shape[0] % count == 0)
    return [count for count in counts if _products(problem, count).traffic_bytes <= _MAX_WORKSPACE_BYTES]


def _transform(
    problem: FpropProblem, target: Target, config: WinogradConfig, arrays: dict[int, Address], index: int, filters: bool
) -> KernelSpec:
    """Builds the launch that transforms a slice's input or result, by `index`. With `filters`, it does those too."""
    products, part = _products(problem, config.slices), _slice(problem, config.slices)
    points, (down, across), workspace = products.tensors[index], _tiles(problem), len(problem.tensors)
    stage, run = "operands" if index == INPUT else "results", _PLANAR_RUN if points.is_planar else 1
    filter_blocks = ceil_div(problem.k * problem.c, _THREADS) if filters else 0
    blocks = ceil_div(round_up(products.pixels, run) * points.shape[1] // _POINTS, _THREADS)
    return conv_config.kernel(
        part,
        name=f"winograd_{stage}_f32",
        header=f"winograd/{stage}.cuh",
        constants={
            "RUN": run,
            "TILE_N": 1,
            "EVEN_RESULT": False,
            "Y_PIXEL_VECTOR": epilogue.pixel_vector(part.output),  # tiles begin anew in each row
            **pdl.constants(target),
        },
        parameters={
            **epilogue.parameters(part.epilogue_spec, even=False),
            "points": fields.view(workspace, points.strides, offset_bytes=arrays[index].offset_bytes),
            "tiles": fields.integer(products.pixels),
            "tiles_down": fields.divisor(down),
            "tiles_across": fields.divisor(across),
            "filter_points": fields.view(workspace, offset_bytes=arrays[WEIGHT].offset_bytes),
            "filter_blocks": fields.integer(filter_blocks),
        },
        threads=_THREADS,
        family=Winograd.name,
        config=config._asdict(),
        grid=(filter_blocks + blocks, 1, 1),
        dependent=target.has(Feature.PDL),
    )


class Winograd(ConvFamily[FpropProblem, WinogradConfig]):
    name = "winograd"
    config_type = WinogradConfig

    def why_unsupported(self, problem: FpropProblem, target: Target) -> str | None:
        if problem.input.dtype is not DType.float32 or problem.groups > 1 or problem.folds_border:
            return "it takes float32 in one group, padded with zeros"
        windows = [(axis.taps, axis.stride, axis.dilation, axis.input_dilation) for axis in problem.axes]
        if windows != [(3, 1, 1, 1)] * 2:
            return "it takes 3x3 filters, with no stride or dilation"
        if is_open(problem.pixels) or not problem.pixels or conv_config.needs_wide_counts(problem):
            return "the sizes must be fixed, and the batch not empty"
        return (
            None if _slicings(problem) else f"the transformed arrays would take over {_MAX_WORKSPACE_BYTES >> 20} MiB"
        )

    def proposals(self, problem: FpropProblem, target: Target, pins: Pins) -> Iterator[WinogradConfig]:
        """Slices are not made much smaller than L2 needs them to be."""
        fewest, *more = _slicings(problem)
        useful = [each for each in more if _products(problem, each).input.span_bytes > target.l2_bytes // 5]
        for slices in pins.among("slices", [fewest, *useful][-_PROPOSED_SLICINGS:]):
            products = _products(problem, slices if slices in (fewest, *more) else fewest)
            for gemm in _GEMM.proposals(products, target, pins):
                yield WinogradConfig._make((*gemm[:-1], slices))

    def why_config_unsupported(self, problem: FpropProblem, target: Target, config: WinogradConfig) -> str | None:
        if config.slices not in (slicings := _slicings(problem)):
            return f"slices is {config.slices}; here it must be one of {slicings}"
        return _GEMM.why_config_unsupported(_products(problem, config.slices), target, config.gemm)

    def approach(self, config: WinogradConfig) -> object:
        return config.slices

    def handicap(self, config: WinogradConfig) -> float:
        """It is never chosen untimed, since it rounds sums of neighbouring inputs, which the direct method does not."""
        return _UNTIMED_HANDICAP

    def estimate(self, problem: FpropProblem, target: Target, config: WinogradConfig) -> float:
        products, launch_us = _products(problem, config.slices), costs_of(target, "relayout", Costs).launch_us
        moved_bytes = _slice(problem, config.slices).traffic_bytes + products.traffic_bytes
        moving_us = moved_bytes / (target.rates.memory_gb_per_s * 1e3)
        return config.slices * (2 * launch_us + moving_us + _GEMM.estimate(products, target, config.gemm))

    def build(self, problem: FpropProblem, target: Target, config: WinogradConfig) -> Program:
        """The workspace holds the GEMM's own, and then its three arrays."""
        products, workspace = _products(problem, config.slices), len(problem.tensors)
        gemm = _GEMM.build(products, target, config.gemm)
        arrays, end = {len(products.tensors): Address(workspace)}, gemm.workspace_bytes
        for index, tensor in enumerate(products.tensors):
            arrays[index] = Address(workspace, round_up(end, _ALIGNMENT_BYTES))
            end = arrays[index].offset_bytes + tensor.span_bytes

        launches = list[KernelSpec]()
        for first in range(0, images := problem.input.shape[0], images // config.slices):
            tensors = ((index, each) for index, each in enumerate(problem.tensors) if index != WEIGHT)
            moves = {index: Address(index, first * each.strides[0] * each.dtype.size_bytes) for index, each in tensors}
            launches.append(_transform(problem, target, config, arrays, INPUT, first == 0).relocated(moves))
            launches += (launch.relocated(arrays) for launch in gemm.launches)
            launches.append(_transform(problem, target, config, arrays, OUTPUT, False).relocated(moves))
        return Program.of(problem, launches, round_up(end, _ALIGNMENT_BYTES))
