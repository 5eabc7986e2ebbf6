"""The host side of prologue.cuh, for fprop and for wgrad."""

from functools import lru_cache

from convsmith.kernels.epilogue import epilogue
from convsmith.kernels.epilogue.cost import instructions, special_clocks
from convsmith.kernels.gemm.sm90.config import Fusion
from convsmith.program import parameters as fields
from convsmith.program.parameters import Field
from convsmith.spec.conv import ConvProblem
from convsmith.spec.dtype import DType
from convsmith.spec.epilogue import EpilogueSpec
from convsmith.spec.fused import Prologue


@lru_cache(maxsize=64)
def fusion(prologue: Prologue) -> Fusion:
    """Two conversions come with its functions. An operand that varies by image takes a selection, and is held twice."""
    by_image = sum(map(epilogue.varies_by_pixel, prologue.operands))
    return Fusion(
        prologue_instructions=2 + instructions(prologue.expression) + by_image,
        prologue_operands=len(prologue.operands) + by_image,
        prologue_selections=by_image,
        prologue_special_clocks=special_clocks(prologue.expression),
    )


def parameters(prologue: Prologue, first_buffer: int) -> dict[str, Field]:
    return {"prologue_operands": fields.views(first_buffer, [operand.strides for operand in prologue.operands])}


def functor(prologue: Prologue, conv: ConvProblem) -> str:
    spec = EpilogueSpec(conv.input, prologue.operands, prologue.expression, DType.float32)
    return epilogue.functor(spec, conv.c, "Prologue")
