"""What runs plans: a CUDA GPU, or the emulator."""

from collections.abc import Callable, Sequence
from typing import Protocol

from convsmith.kernels.plan import Plan
from convsmith.spec.target import Target

# Takes the addresses of a plan's buffers, the epilogue's numbers, and a stream's handle.
Launcher = Callable[[Sequence[int], Sequence[float], int], None]


class Device(Protocol):
    def load(self, plan: Plan, target: Target) -> Launcher:
        """Build the plan's kernels, or fetch them from the cache, and bind their parameters."""
