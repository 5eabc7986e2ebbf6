"""The kernel families.

Listing one here makes it a candidate for every convolution of its directions, and a subject of every test. A network's
other problems each have one family, which has no choices to make.
"""

from typing import Any

from convsmith.kernels.families import pointwise, reduce, resample
from convsmith.kernels.families.banded import Banded
from convsmith.kernels.families.depthwise import Depthwise
from convsmith.kernels.families.depthwise_wgrad import DepthwiseWgrad
from convsmith.kernels.families.filter import Filter
from convsmith.kernels.families.mma import Mma
from convsmith.kernels.families.simt import Simt
from convsmith.kernels.families.stem import Stem
from convsmith.kernels.families.stem_wgrad import StemWgrad
from convsmith.kernels.families.wgmma import Wgmma
from convsmith.kernels.families.wgmma_wgrad import WgmmaWgrad
from convsmith.kernels.family import Family
from convsmith.kernels.plan import Plan
from convsmith.kernels.prepared import Prepared
from convsmith.kernels.transposed import Bordered, Phased
from convsmith.spec.strided import ProgramProblem, ResampleProblem
from convsmith.spec.target import Target

_GEMMS: list[Family[Any]] = [Prepared(Wgmma()), Prepared(Mma()), Prepared(Simt())]
_ON_PATCHES: list[Family[Any]] = [Stem(), Depthwise(), Banded(), Filter()]


def _by_name(*families: Family[Any]) -> dict[str, Family[Any]]:
    return {family.name: family for family in families}


FAMILIES = _by_name(*_GEMMS, *_ON_PATCHES)
FAMILIES_BY_DIRECTION = {
    "fprop": FAMILIES,
    "dgrad": _by_name(*map(Bordered, (*_GEMMS, *map(Phased, _ON_PATCHES)))),
    "wgrad": FAMILIES | _by_name(Prepared(WgmmaWgrad()), StemWgrad(), DepthwiseWgrad()),
}


def strided_plan(problem: ProgramProblem | ResampleProblem, target: Target) -> Plan:
    if isinstance(problem, ResampleProblem):
        return resample.build(problem, target)
    return (reduce.build if problem.axes else pointwise.build)(problem, target)
