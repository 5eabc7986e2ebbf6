"""The host side of the winograd family. Its configs are those of the GEMM family that multiplies the points."""

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from convsmith.kernels.codegen import conv_config
from convsmith.kernels.core import pdl
from convsmith.kernels.costs import costs_of
from convsmith.kernels.epilogue import epilogue
from convsmith.kernels.family import AnyConvFamily, Pins, Wrapper
from convsmith.kernels.transforms.relayout import Costs
from convsmith.program import parameters as fields
from convsmith.program.address import Address
from convsmith.program.launch import KernelSpec
from convsmith.program.parameters import Field
from convsmith.program.program import Program
from convsmith.spec.conv import INPUT, NO_AXIS, OUTPUT, WEIGHT, Axis, FpropProblem
from convsmith.spec.dtype import DType
from convsmith.spec.sizes import ceil_div, is_open, round_up
from convsmith.spec.target import Feature, Target
from convsmith.spec.tensor import TensorSpec, channels_last

_POINTS, _VECTOR, _PLANAR_RUN, _THREADS, _ALIGNMENT_BYTES = 16, 4, 128, 256, 256
_MAX_WORKSPACE_BYTES = 512 << 20


def _tiles(problem: FpropProblem) -> list[int]:
    """Down and across one image."""
    return [ceil_div(axis.outputs, 2) for axis in problem.axes]


@lru_cache(maxsize=16)
def _products(problem: FpropProblem) -> FpropProblem:
    """A 1x1 layer with a group for each point, and a pixel for each tile."""
    tiles = round_up(math.prod(_tiles(problem), start=problem.input.shape[0]), _VECTOR)

    def points(like: TensorSpec) -> TensorSpec:
        shape = (1, _POINTS * like.shape[1], 1, tiles)
        return TensorSpec.dense(shape, DType.float32, None if like.is_planar else channels_last(4)).canonical()

    weight = TensorSpec.dense((_POINTS * problem.k, problem.c, 1, 1), DType.float32, (2, 3, 1, 0)).canonical()
    return FpropProblem(
        points(problem.input), points(problem.output), (NO_AXIS, Axis(tiles, 1)), _POINTS, weight=weight
    )


class Winograd(Wrapper[FpropProblem]):
    def __init__(self, gemm: AnyConvFamily) -> None:
        super().__init__(gemm)
        self.name = "winograd"

    def why_unsupported(self, problem: FpropProblem, target: Target) -> str | None:
        if problem.input.dtype is not DType.float32 or problem.groups > 1 or problem.folds_border:
            return "it takes float32 in one group, padded with zeros"
        if [(axis.taps, axis.stride, axis.dilation, axis.input_dilation) for axis in problem.axes] != [
            (3, 1, 1, 1)
        ] * 2:
            return "it takes 3x3 filters, with no stride or dilation"
        if is_open(problem.pixels) or not problem.pixels or conv_config.needs_wide_counts(problem):
            return "the sizes must be fixed, and the batch not empty"
        if _products(problem).traffic_bytes > _MAX_WORKSPACE_BYTES:
            return f"the transformed arrays would take over {_MAX_WORKSPACE_BYTES >> 20} MiB"
        return self.inner.why_unsupported(_products(problem), target)

    def proposals(self, problem: FpropProblem, target: Target, pins: Pins) -> Iterator[Any]:
        return self.inner.proposals_for(_products(problem), target, pins)

    def why_config_unsupported(self, problem: FpropProblem, target: Target, config: Any) -> str | None:
        return self.inner.why_config_unsupported(_products(problem), target, config)

    def handicap(self, config: Any) -> float:
        """It is never chosen untimed, since it rounds sums of neighbouring inputs, which the direct method does not."""
        return 100 * self.inner.handicap(config)

    def estimate(self, problem: FpropProblem, target: Target, config: Any) -> float:
        products, costs = _products(problem), costs_of(target, "relayout", Costs)
        moving_us = (problem.traffic_bytes + products.traffic_bytes) / (target.rates.memory_gb_per_s * 1e3)
        return 2 * costs.launch_us + moving_us + self.inner.estimate(products, target, config)

    def build(self, problem: FpropProblem, target: Target, config: Any) -> Program:
        """The workspace holds the GEMM's own, and then its three arrays."""
        products, workspace = _products(problem), len(problem.tensors)
        gemm = self.inner.build(products, target, config)
        moves, end = {len(products.tensors): Address(workspace)}, gemm.workspace_bytes
        for index, tensor in enumerate(products.tensors):
            moves[index] = Address(workspace, round_up(end, _ALIGNMENT_BYTES))
            end = moves[index].offset_bytes + tensor.span_bytes

        def transform(stage: str, index: int, more_blocks: int, more: Mapping[str, Field]) -> KernelSpec:
            points, (down, across) = products.tensors[index], _tiles(problem)
            run = _PLANAR_RUN if points.is_planar else 1
            threads = round_up(products.pixels, run) * points.shape[1] // _POINTS
            return conv_config.kernel(
                problem,
                name=f"winograd_{stage}_f32",
                header=f"winograd/{stage}.cuh",
                constants={"RUN": run, "TILE_N": 1, "EVEN_RESULT": False, **pdl.constants(target)},
                parameters={
                    **epilogue.parameters(problem.epilogue_spec, even=False),
                    "points": fields.view(workspace, points.strides, offset_bytes=moves[index].offset_bytes),
                    "tiles": fields.integer(products.pixels),
                    "tiles_down": fields.divisor(down),
                    "tiles_across": fields.divisor(across),
                    **more,
                },
                threads=_THREADS,
                family=self.name,
                config=config._asdict(),
                grid=(more_blocks + ceil_div(threads, _THREADS), 1, 1),
                dependent=target.has(Feature.PDL),
            )

        filter_blocks = ceil_div(problem.k * problem.c, _THREADS)
        filters = {
            "filter_points": fields.view(workspace, offset_bytes=moves[WEIGHT].offset_bytes),
            "filter_blocks": fields.integer(filter_blocks),
        }
        launches = (
            transform("operands", INPUT, filter_blocks, filters),
            *(launch.relocated(moves) for launch in gemm.launches),
            transform("results", OUTPUT, 0, {}),
        )
        return Program.of(problem, launches, round_up(end, _ALIGNMENT_BYTES))
