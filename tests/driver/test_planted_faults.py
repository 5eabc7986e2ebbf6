"""A fault that is planted in the launch path's source fails the test that guards it."""

import inspect
import sys
import textwrap

import pytest

from convsmith.engine.runners import cuda_graph
from convsmith.ops import call_cache
from convsmith.program.binding import BoundParameters
from convsmith.runtime import graphs, memory
from convsmith.runtime.arrays import lifetimes
from convsmith.runtime.gpu import Gpu
from tests.driver import test_calls, test_engines
from tests.driver.workloads import WITH_A_WORKSPACE
from tests.stand_in.machines import HOPPER, WITHOUT_POOLS

WARM_CALL = test_calls.test_a_warm_call_takes_other_arrays_and_numbers
PRODUCERS = test_calls.test_the_call_waits_for_a_producers_stream_and_that_stream_for_the_call
CAPTURE = test_calls.test_a_captured_cupy_call_keeps_its_workspace
ARENA = test_engines.test_streams_take_turns_at_an_arena_that_grows
UPDATES = test_engines.test_new_addresses_change_only_the_nodes_that_use_them
MAPS = test_calls.test_the_driver_moves_a_tensor_map_only_when_its_array_moves
BIND, LAUNCH, WAIT = BoundParameters.bind, call_cache.Prepared.launch, "cu.cuStreamWaitEvent"
# name: (the function, its text, what replaces that, the test, what the test must then say)
FAULTS = {
    "a pointer's offset": (BoundParameters.point_at, "[(offset // 8, ", "[(offset // 8 + 1, ", WARM_CALL, "thread"),
    "the numbers' offset": (BIND, "_bytes, offset,", "_bytes, offset - 4,", WARM_CALL, "thread|not equal"),
    "a map that stays": (BIND, "self._move_map", "slice", MAPS, "not equal"),
    "a node that stays": (cuda_graph._Replay.launch, "not ports.is", "ports.is", UPDATES, "not equal"),
    "a missing edge": (graphs.Graph.add_kernel, "if programmatic:", "if False:", UPDATES, "not equal"),
    "no event after a call": (cuda_graph.GpuRunner.run, "cu.cuEventRecord", "slice", ARENA, "no event"),
    "no wait for the arena": (cuda_graph.GpuRunner._bases, WAIT, "slice", ARENA, "no event"),
    "an arena freed early": (memory.Holdings.free, WAIT, "slice", ARENA, "no event"),
    "no wait for a producer": (lifetimes.order_streams, WAIT, "slice", PRODUCERS, "no event"),
    "a workspace freed early": (LAUNCH, "append(address)", "append(address); workspace = None", CAPTURE, "freed"),
    "a captured workspace freed": (LAUNCH, "_captured_workspaces.append", "id", CAPTURE, "freed"),
    "no wait without a pool": (Gpu.free, "cu.cuStreamSynchronize", "id", ARENA, "no event"),
}


@pytest.fixture
def machine(fault):
    return WITHOUT_POOLS if "pool" in fault else HOPPER


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # a finalizer may meet the fault too
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(fault, stand_in, request, monkeypatch):
    function, right, wrong, test, message = FAULTS[fault]
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(right) == 1
    exec(source.replace(right, wrong), vars(sys.modules[function.__module__]), made := {})
    monkeypatch.setattr(function, "__code__", made[function.__name__].__code__)
    names = inspect.signature(test).parameters
    fixtures = {name: WITH_A_WORKSPACE if name == "options" else request.getfixturevalue(name) for name in names}
    stand_in.excuse_findings()
    with pytest.raises(AssertionError, match=message):
        test(**fixtures)
