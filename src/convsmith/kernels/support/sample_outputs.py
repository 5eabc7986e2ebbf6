"""The launch that copies chosen elements of a tensor into a list, for the tuner to check."""

from convsmith.kernels.codegen.source import assemble
from convsmith.program import parameters as fields
from convsmith.program.launch import KernelSpec
from convsmith.program.parameters import ParameterBlock
from convsmith.spec.sizes import ceil_div
from convsmith.spec.tensor import TensorSpec

_THREADS = 128


def gather(array: TensorSpec, count: int) -> KernelSpec:
    """Its buffers are the array, `count` 64-bit element offsets, and the list."""
    views = {name: fields.view(buffer) for buffer, name in enumerate(("array", "offsets", "list"))}
    block = ParameterBlock.of({**views, "count": fields.integer(count)})
    name, types = f"gather_{array.dtype.cuda_name}", {"Element": array.dtype.cuda_name}
    source = assemble(
        name=name, header="support/sample_outputs.cuh", types=types, constants={}, parameters=block, threads=_THREADS
    )
    return KernelSpec(name, "gather", {}, source, block, (ceil_div(count, _THREADS), 1, 1), _THREADS)
