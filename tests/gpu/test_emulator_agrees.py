"""The emulator against the hardware: one source, the same bits."""

from dataclasses import replace

import pytest

from convsmith.spec.conv import DIRECTIONS
from tests.cases import families_of, random_case, random_config
from tests.harness import EPILOGUES, Run
from tests.places import ARCHS, Place

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("arch", "direction", "family"), [(a, d, f) for a in ARCHS for d in DIRECTIONS for f in families_of(a, d)]
)
@pytest.mark.parametrize("number", range(2))
def test_bit_for_bit_on_integers(arch, direction, family, number):
    case = replace(random_case(100 + number, family, arch, direction), integers=True)
    case = case if EPILOGUES[case.epilogue][-1] else replace(case, epilogue="residual")
    emulated, real = Run(case, Place("emulator", arch)), Run(case, Place("cuda", arch))
    options = {"family": family, "config": random_config(emulated, family, number)}
    assert emulated.explain(**options).launches[0].source == real.explain(**options).launches[0].source
    assert emulated(**options).tobytes() == real(**options).tobytes()
