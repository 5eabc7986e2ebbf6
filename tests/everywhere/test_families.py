"""Every registered family, on each device and architecture, against the float64 reference."""

import pytest

from convsmith.kernels.families import FAMILIES
from tests.cases import CASES, accepts, families_of, random_case, random_config
from tests.harness import Run
from tests.places import CPU, EMULATORS, GPUS, marks_of

_FAMILIES_OF = {arch: families_of(arch) for arch in {place.arch for place in EMULATORS + GPUS}}
_PAIRS = [(place, family) for place in EMULATORS + GPUS for family in _FAMILIES_OF[place.arch]]


def test_every_family_and_case_is_tested():
    assert {family for _, family in _PAIRS} == set(FAMILIES)
    assert all(accepts("simt", case, "sm_75") for case in CASES.values())


@pytest.mark.parametrize(
    ("place", "family", "name"),
    [
        pytest.param(place, family, name, id=f"{place}-{family}-{name}", marks=marks_of(place))
        for place, family in _PAIRS
        for name, case in CASES.items()
        if accepts(family, case, place.arch)
    ],
)
def test_listed_case(place, family, name):
    run = Run(CASES[name], place)
    assert run.explain(family=family).launches[0].family == family
    run.check(family=family)


@pytest.mark.usefixtures("small_gpus")
@pytest.mark.parametrize(("place", "family"), [pytest.param(p, f, id=f"{p}-{f}", marks=marks_of(p)) for p, f in _PAIRS])
def test_random_case_with_a_random_config(place, family, seed, monkeypatch):
    monkeypatch.setenv("CONVSMITH_EMULATOR_SEED", str(seed))
    run = Run(random_case(seed, family, place.arch), place, seed)
    config = random_config(run, family, seed)
    launch = run.explain(family=family, config=config).launches[0]
    assert (launch.family, launch.config) == (family, config)
    run.check(family=family, config=config)


@pytest.mark.parametrize("name", CASES)
def test_listed_case_on_the_cpu(name):
    Run(CASES[name], CPU).check()


def test_random_case_on_the_cpu(seed):
    Run(random_case(seed), CPU, seed).check()
