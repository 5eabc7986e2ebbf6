"""The kernel families. Listing one here makes it a candidate for every problem, and a subject of every test."""

from typing import Any

from convsmith.kernels.families.depthwise import Depthwise
from convsmith.kernels.families.filter import Filter
from convsmith.kernels.families.mma import Mma
from convsmith.kernels.families.simt import Simt
from convsmith.kernels.families.stem import Stem
from convsmith.kernels.families.wgmma import Wgmma
from convsmith.kernels.family import Family
from convsmith.kernels.prepared import Prepared

_ALL: list[Family[Any]] = [Prepared(Wgmma()), Prepared(Mma()), Prepared(Simt()), Stem(), Depthwise(), Filter()]
FAMILIES = {family.name: family for family in _ALL}
