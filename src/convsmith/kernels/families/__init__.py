"""The kernel families, by the kind of problem that they run.

Listing one here makes it a candidate for every problem of that kind, and a subject of the tests.
"""

from typing import Any

from convsmith.kernels.families.banded import Banded
from convsmith.kernels.families.depthwise import Depthwise
from convsmith.kernels.families.depthwise_wgrad import DepthwiseWgrad
from convsmith.kernels.families.filter import Filter
from convsmith.kernels.families.mma import Mma
from convsmith.kernels.families.pointwise import Pointwise
from convsmith.kernels.families.reduce import Reduce
from convsmith.kernels.families.resample import Resample
from convsmith.kernels.families.simt import Simt
from convsmith.kernels.families.stem import Stem
from convsmith.kernels.families.stem_wgrad import StemWgrad
from convsmith.kernels.families.wgmma import Wgmma
from convsmith.kernels.families.wgmma_wgrad import WgmmaWgrad
from convsmith.kernels.family import AnyConvFamily, Family
from convsmith.kernels.prepared import Prepared
from convsmith.kernels.transposed import Bordered, Phased


def _by_name(*families: Family[Any, Any]) -> dict[str, Family[Any, Any]]:
    return {family.name: family for family in families}


_MULTISTAGE: list[AnyConvFamily] = [Prepared(Mma()), Prepared(Simt())]
_GEMMS: list[AnyConvFamily] = [Prepared(Wgmma()), *_MULTISTAGE]
_DIRECT: list[AnyConvFamily] = [Stem(), Depthwise(), Banded(), Filter()]

FAMILIES = _by_name(*_GEMMS, *_DIRECT)  # those that the `family` option may name
FAMILIES_BY_KIND = {
    "fprop": FAMILIES,
    "dgrad": _by_name(*map(Bordered, (*_GEMMS, *map(Phased, _DIRECT)))),
    "wgrad": _by_name(Prepared(WgmmaWgrad()), *_MULTISTAGE, StemWgrad(), DepthwiseWgrad()),
    "filter": _by_name(FAMILIES["filter"]),
    "pointwise": _by_name(Pointwise()),
    "reduce": _by_name(Reduce()),
    "resample": _by_name(Resample()),
}
