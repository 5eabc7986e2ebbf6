"""These tests run the launch path of a GPU on the stand-in driver."""

import pytest

from tests.stand_in.arrays import cupy_on, new_stream
from tests.stand_in.install import installed
from tests.stand_in.machines import HOPPER


@pytest.fixture
def machine():
    """A test names another by parametrising this."""
    return HOPPER


@pytest.fixture
def stand_in(machine):
    with installed(machine) as driver:
        yield driver


@pytest.fixture
def stream(stand_in):
    return new_stream()


@pytest.fixture
def cupy(stand_in, stream, monkeypatch):
    with cupy_on(stand_in, stream, monkeypatch) as module:
        yield module
