"""The kernel families. Listing one here makes it a candidate for every problem, and a subject of every test."""

from typing import Any

from convsmith.kernels.families.mma import Mma
from convsmith.kernels.families.simt import Simt
from convsmith.kernels.families.wgmma import Wgmma
from convsmith.kernels.family import Family

FAMILIES: dict[str, Family[Any]] = {family.name: family for family in (Wgmma(), Mma(), Simt())}
