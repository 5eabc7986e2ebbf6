"""The one way in which the tuner, the profiler and the benchmark time a CUDA graph."""

from collections.abc import Callable
from contextlib import ExitStack

from convsmith.runtime import driver
from convsmith.runtime.driver import cu


def replay_us(replay: Callable[[], object], stream: int) -> float:
    """The GPU's microseconds for one replay. `replay` submits it to the stream, whose context must be current.

    The graph is replayed twice. The first replay keeps the GPU busy while the host submits the timed one, so that the
    time does not depend on the host's speed.
    """
    with ExitStack() as stack:
        events = []
        for _ in range(2):
            events.append(cu.cuEventCreate(0))
            stack.callback(driver.unchecked().cuEventDestroy, events[-1])  # after a fault, only that is worth reporting
        for event in events:
            replay()
            cu.cuEventRecord(event, stream)
        cu.cuEventSynchronize(events[1])
        return 1e3 * cu.cuEventElapsedTime(*events)
