"""Every registered family, on each device and architecture, against the float64 reference."""

from dataclasses import replace
from functools import cache

import pytest

from convsmith.kernels.registry import FAMILIES
from convsmith.spec.conv import DIRECTIONS
from tests.cases import CASES, GRADIENT_CASES, accepts, random_case, random_config, turn_of
from tests.harness import Run
from tests.places import CPU, EMULATORS, GPUS, marks_of

_LISTED = {
    (direction, name): replace(case, direction=direction)
    for direction in DIRECTIONS
    for name, case in (CASES if direction == "fprop" else CASES | GRADIENT_CASES).items()
}


@cache
def _accepted(family, arch):
    return [key for key, case in _LISTED.items() if accepts(family, case, arch)]


def _listed(place, family):
    """To save time, the emulator takes only one gradient of a case that is not there for its gradients."""
    return [
        (direction, name)
        for direction, name in _accepted(family, place.arch or "sm_90")
        if place.device == "cuda" or name in GRADIENT_CASES or direction in ("fprop", DIRECTIONS[1 + turn_of(name) % 2])
    ]


_DIRECTIONS = {
    (place, family): sorted({direction for direction, _ in _accepted(family, place.arch or "sm_90")})
    for place in EMULATORS + GPUS
    for family in FAMILIES
    if _listed(place, family)
}


def test_every_family_and_case_is_tested():
    tested = {(family, direction) for (_, family), directions in _DIRECTIONS.items() for direction in directions}
    assert tested == {(family, direction) for family in FAMILIES for direction in DIRECTIONS} - {
        ("filter", "wgrad"),
        ("banded", "wgrad"),
        ("sequence", "wgrad"),
        ("winograd", "wgrad"),
    }
    assert _accepted("simt", "sm_75") == list(_LISTED)


@pytest.mark.parametrize(
    ("place", "family", "key"),
    [
        pytest.param(place, family, key, id=f"{place}-{family}-{'-'.join(key)}", marks=marks_of(place))
        for place in EMULATORS + GPUS
        for family in FAMILIES
        for key in _listed(place, family)
    ],
)
@pytest.mark.in_turns
def test_listed_case(place, family, key):
    run = Run(_LISTED[key], place)
    assert run.explain(family=family).launches[0].family == family
    run.check(family=family)


@pytest.mark.usefixtures("small_gpus")
@pytest.mark.parametrize(
    ("place", "family"),
    [pytest.param(p, f, id=f"{p}-{f}", marks=marks_of(p)) for p, f in _DIRECTIONS],
)
@pytest.mark.in_turns
def test_random_case_with_a_random_config(place, family, seed, monkeypatch):
    monkeypatch.setenv("CONVSMITH_EMULATOR_SEED", str(seed))
    directions = _DIRECTIONS[place, family]
    run = Run(random_case(seed, family, place.arch, directions[seed % len(directions)]), place, seed)
    config = random_config(run, family, seed)
    launch = run.explain(family=family, config=config).launches[0]
    assert (launch.family, launch.config) == (family, config)
    run.check(family=family, config=config)


@pytest.mark.parametrize("key", _LISTED, ids="-".join)
def test_listed_case_on_the_cpu(key):
    Run(_LISTED[key], CPU).check()


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_random_case_on_the_cpu(direction, seed):
    for number in range(8 * seed, 8 * seed + 8):
        Run(random_case(number, direction=direction), CPU, number).check()
