"""The host side of fused_wgrad.cuh. Its configs are those of plain wgrad."""

from collections.abc import Iterator

from convsmith.kernels.elementwise.gathering import HALVES
from convsmith.kernels.epilogue.epilogue import varies_by_pixel
from convsmith.kernels.family import Family, Pins
from convsmith.kernels.gemm.sm90 import cost, prologue
from convsmith.kernels.gemm.sm90.config import WgmmaWgradConfig, WgradTraits
from convsmith.kernels.gemm.sm90.wgrad import WgmmaWgrad
from convsmith.kernels.gemm.tma.conv_maps import tile_k
from convsmith.program import parameters as fields
from convsmith.program.address import Address
from convsmith.program.program import Program
from convsmith.spec.dtype import DType
from convsmith.spec.fused import FusedWgradProblem
from convsmith.spec.target import Target

_PLAIN = WgmmaWgrad()


class WgmmaFusedWgrad(Family[FusedWgradProblem, WgmmaWgradConfig]):
    name = "wgmma"
    config_type = WgmmaWgradConfig

    def why_unsupported(self, problem: FusedWgradProblem, target: Target) -> str | None:
        conv = problem.conv
        if conv.groups > 1 or conv.taps > 1 or conv.padded or conv.input.dtype not in HALVES:
            return "a prologue needs 16-bit floats, one group, and a 1x1 filter without padding"
        if any(map(varies_by_pixel, problem.prologue.operands)) and conv.pixels // conv.input.shape[0] < tile_k(conv):
            return "a k-tile's pixels would be of more than two images"
        return _PLAIN.why_unsupported(conv, target)

    def proposals(self, problem: FusedWgradProblem, target: Target, pins: Pins) -> Iterator[WgmmaWgradConfig]:
        return _PLAIN.proposals(problem.conv, target, pins)

    def why_config_unsupported(
        self, problem: FusedWgradProblem, target: Target, config: WgmmaWgradConfig
    ) -> str | None:
        return _PLAIN.why_config_unsupported(problem.conv, target, config, prologue.fusion(problem.prologue))

    def variants(self, config: WgmmaWgradConfig) -> list[WgmmaWgradConfig]:
        return _PLAIN.variants(config)

    def approach(self, config: WgmmaWgradConfig) -> object:
        return _PLAIN.approach(config)

    def estimate(self, problem: FusedWgradProblem, target: Target, config: WgmmaWgradConfig) -> float:
        traits = WgradTraits(problem.conv, target, config)
        return cost.estimate_wgrad(problem.conv, target, config, traits, prologue.fusion(problem.prologue))

    def build(self, problem: FusedWgradProblem, target: Target, config: WgmmaWgradConfig) -> Program:
        """The plain program numbers its workspace right after its own tensors, so the prologue's come after that."""
        conv, own, workspace = problem.conv, problem.prologue, len(problem.conv.tensors)
        parameters = {
            "scalars": fields.scalars(own.expression.scalar_count, DType.float32),
            **prologue.parameters(own, workspace + 1),
        }
        constants = {"FIRST_PROLOGUE_SCALAR": 0, "INTERLEAVED": not any(map(varies_by_pixel, own.operands))}
        plain = _PLAIN.plan(conv, target, config, constants, parameters, prologue.functor(own, conv))
        moves = {workspace + 1 + index: Address(workspace + index) for index in range(len(own.operands))}
        moves[workspace] = Address(len(problem.tensors))
        return Program.of(problem, (launch.relocated(moves) for launch in plain.launches), plain.workspace_bytes)
