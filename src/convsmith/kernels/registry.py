"""The kernel families, by the kind of problem that they run.

Listing one here makes it a candidate for every problem of that kind, and a subject of the tests.
"""

from typing import Any

from convsmith.kernels.attention.multistage.mainloop import MmaAttention, SimtAttention
from convsmith.kernels.attention.sm90.mainloop import WgmmaAttention
from convsmith.kernels.chain.chain import Chain
from convsmith.kernels.chain.sm90.mainloop import WgmmaChain
from convsmith.kernels.direct.banded.fprop import Banded
from convsmith.kernels.direct.depthwise.fprop import Depthwise
from convsmith.kernels.direct.depthwise.wgrad import DepthwiseWgrad
from convsmith.kernels.direct.filter.fprop import Filter
from convsmith.kernels.direct.sequence.fprop import Sequence
from convsmith.kernels.direct.stem.fprop import Stem
from convsmith.kernels.direct.stem.pooled import PooledStem
from convsmith.kernels.direct.stem.wgrad import StemWgrad
from convsmith.kernels.elementwise.casts import Casts
from convsmith.kernels.elementwise.pointwise import Pointwise
from convsmith.kernels.elementwise.reduce import Reduce
from convsmith.kernels.elementwise.resample import Resample
from convsmith.kernels.family import AnyConvFamily, Family
from convsmith.kernels.gate.excitation import Excitation
from convsmith.kernels.gate.gate import Gate
from convsmith.kernels.gemm.multistage.mma import Mma
from convsmith.kernels.gemm.multistage.simt import Simt
from convsmith.kernels.gemm.sm90.fprop import Wgmma
from convsmith.kernels.gemm.sm90.fused import WgmmaFused
from convsmith.kernels.gemm.sm90.fused_wgrad import WgmmaFusedWgrad
from convsmith.kernels.gemm.sm90.wgrad import WgmmaWgrad
from convsmith.kernels.ordered import families as ordered
from convsmith.kernels.transforms.dgrad import FoldedPadding, PhaseLaunches
from convsmith.kernels.transforms.fold_depth import FoldedDepth
from convsmith.kernels.transforms.operand_prep import OperandPrep
from convsmith.kernels.winograd.fprop import Winograd


def _by_name(*families: Family[Any, Any]) -> dict[str, Family[Any, Any]]:
    return {family.name: family for family in families}


_MULTISTAGE: list[AnyConvFamily] = [OperandPrep(Mma()), OperandPrep(Simt())]
_GEMMS: list[AnyConvFamily] = [OperandPrep(Wgmma()), *_MULTISTAGE, Winograd()]
_DIRECT: list[AnyConvFamily] = [Stem(), Depthwise(), Banded(), Filter(), Sequence()]
_BY_DIRECTION: dict[str, list[AnyConvFamily]] = {
    "fprop": [*_GEMMS, *_DIRECT],
    "dgrad": [*map(FoldedPadding, (*_GEMMS, *map(PhaseLaunches, _DIRECT)))],
    "wgrad": [OperandPrep(WgmmaWgrad()), *_MULTISTAGE, StemWgrad(), DepthwiseWgrad()],
}

FAMILIES = _by_name(*_BY_DIRECTION["fprop"])  # those that the `family` option may name
FAMILIES_BY_KIND = {
    **{direction: _by_name(*families) for direction, families in _BY_DIRECTION.items()},
    **{f"{direction}3d": _by_name(*map(FoldedDepth, families)) for direction, families in _BY_DIRECTION.items()},
    "filter": _by_name(FAMILIES["filter"]),
    "pointwise": _by_name(Pointwise()),
    "reduce": _by_name(Reduce()),
    "resample": _by_name(Resample()),
    **{family.name: _by_name(family) for family in ordered.FAMILIES},
    "fused": _by_name(WgmmaFused(), Chain(), WgmmaChain(), Gate(), PooledStem()),
    "fused_wgrad": _by_name(WgmmaFusedWgrad()),
    "excitation": _by_name(Excitation()),
    "casts": _by_name(Casts()),
    "attention": _by_name(WgmmaAttention(), MmaAttention(), SimtAttention()),
}
