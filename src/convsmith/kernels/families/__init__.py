"""The kernel families.

Listing one in FAMILIES makes it a candidate for every convolution, and a subject of every test. A network's other
problems each have one family, which has no choices to make.
"""

from typing import Any

from convsmith.kernels.families import pointwise, reduce, resample
from convsmith.kernels.families.depthwise import Depthwise
from convsmith.kernels.families.filter import Filter
from convsmith.kernels.families.mma import Mma
from convsmith.kernels.families.simt import Simt
from convsmith.kernels.families.stem import Stem
from convsmith.kernels.families.wgmma import Wgmma
from convsmith.kernels.family import Family
from convsmith.kernels.plan import Plan
from convsmith.kernels.prepared import Prepared
from convsmith.spec.strided import ProgramProblem, ResampleProblem
from convsmith.spec.target import Target

_ALL: list[Family[Any]] = [Prepared(Wgmma()), Prepared(Mma()), Prepared(Simt()), Stem(), Depthwise(), Filter()]
FAMILIES = {family.name: family for family in _ALL}


def strided_plan(problem: ProgramProblem | ResampleProblem, target: Target) -> Plan:
    if isinstance(problem, ResampleProblem):
        return resample.build(problem, target)
    return (reduce.build if problem.axes else pointwise.build)(problem, target)
