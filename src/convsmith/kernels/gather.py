"""The plan that copies chosen elements of an array into a list."""

from convsmith.kernels import parameters as fields
from convsmith.kernels.arithmetic import ceil_div
from convsmith.kernels.parameters import ParameterBlock
from convsmith.kernels.plan import KernelSpec, Plan
from convsmith.kernels.source import assemble
from convsmith.spec.dtype import DType
from convsmith.spec.tensor import TensorSpec

_THREADS = 128


def gather_plan(array: TensorSpec, count: int) -> Plan:
    """Its buffers are the array, `count` 64-bit element offsets, and the list."""
    views = {name: fields.view(buffer) for buffer, name in enumerate(("array", "offsets", "list"))}
    block = ParameterBlock.of({**views, "count": fields.integer(count)})
    name, types = f"gather_{array.dtype.cuda_name}", {"Element": array.dtype.cuda_name}
    source = assemble(name=name, entry="gather", types=types, constants={}, parameters=block, threads=_THREADS)
    launch = KernelSpec(name, "gather", {}, source, block, (ceil_div(count, _THREADS), 1, 1), _THREADS)
    words = TensorSpec.dense([count], DType.float64)  # only its bytes matter
    return Plan((launch,), (array, words, TensorSpec.dense([count], array.dtype)), written=2)
