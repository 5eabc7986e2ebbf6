"""Launches the program of a class at sizes that may never come again, and keeps nothing for them."""

from collections.abc import Mapping, Sequence

from convsmith.program.launch import KernelSpec
from convsmith.runtime.driver_calls import Function
from convsmith.runtime.launch import BoundKernel
from convsmith.spec.substitution import Template, at_typical_sizes


class AnySizes:
    """One set of kernels, whose parameters each call rewrites. Two threads may not use it at once."""

    def __init__(self, launches: Sequence[KernelSpec], functions: Sequence[Function]) -> None:
        self._kernels = list(map(BoundKernel, at_typical_sizes(tuple(launches)), functions))
        self._patches = [launch.parameters.patches for launch in launches]
        self._numbers = Template(
            tuple(
                (each.grid, each.shared_bytes, tuple(p.value for p in block.patches), block.pointers, block.tensor_maps)
                for each in launches
                for block in [each.parameters]
            )
        )

    def launch(self, sizes: Mapping[str, int], buffers: Sequence[int], scalars: Sequence[float], stream: int) -> None:
        for kernel, patches, numbers in zip(self._kernels, self._patches, self._numbers.at(sizes), strict=True):
            grid, shared_bytes, values, pointers, tensor_maps = numbers
            kernel.reshape(grid, shared_bytes)
            kernel.patch(patches, values)
            kernel.point_at(pointers, tensor_maps)
            kernel.launch(buffers, scalars, stream)
