"""The host side of layers.cuh, which the gate and excitation families share."""

import math
from collections.abc import Mapping
from typing import Any

from convsmith.kernels.codegen.source import Constants, assemble
from convsmith.kernels.core import pdl
from convsmith.kernels.epilogue import epilogue
from convsmith.program import parameters as fields
from convsmith.program.launch import KernelSpec
from convsmith.program.parameters import Field, ParameterBlock
from convsmith.spec.conv import INPUT, WEIGHT, FpropProblem
from convsmith.spec.dtype import DType
from convsmith.spec.fused import FusedProblem
from convsmith.spec.sizes import ceil_div
from convsmith.spec.target import Target
from convsmith.spec.tensor import WIDEST_ACCESS_BYTES, TensorSpec

_TYPES = (DType.float16, DType.bfloat16, DType.float32)
_OTHER_REGISTERS = 24


def _vector(*tensors: TensorSpec) -> int:
    longest = math.gcd(tensors[0].shape[1], WIDEST_ACCESS_BYTES // tensors[0].dtype.size_bytes)
    return min(tensor.vector_width(1, longest) for tensor in tensors)


def input_vector(problem: FusedProblem) -> int:
    return _vector(problem.layers[0].input, problem.layers[0].weight)


def registers(problem: FusedProblem, threads: int, block_inputs: int) -> int:
    """A load of less than a word still takes a register."""
    (first, second), size = problem.layers, problem.conv.input.dtype.size_bytes
    wide, narrow = input_vector(problem), _vector(second.weight)
    runs = (ceil_div(first.k, threads // 32) + 1) * ceil_div(block_inputs, 32 * wide)
    return runs * ceil_div(wide * size, 4) + second.c // narrow * ceil_div(narrow * size, 4) + _OTHER_REGISTERS


def _why_layer_unsupported(layer: FpropProblem) -> str | None:
    if layer.groups > 1 or layer.padded or not layer.input.shape[2:] == layer.weight.shape[2:] == (1, 1):
        return "it runs linear layers on one vector for each image"
    if layer.input.dtype not in _TYPES or layer.output.dtype not in _TYPES:
        return "it takes floats of up to 32 bits"
    if layer.c > 1 and (layer.input.strides[1], layer.weight.strides[1]) != (1, 1):
        return "the channels of the input and of the weights must be contiguous"
    return "an epilogue operand varies by image" if any(map(epilogue.varies_by_pixel, layer.operands)) else None


def why_unsupported(problem: FusedProblem) -> str | None:
    if len(problem.layers) != 2 or problem.reduction or problem.pool or problem.stores_hidden:
        return "it runs two layers, and nothing else"
    if problem.layers[0].input.dtype is not problem.conv.input.dtype:
        return "both layers must take one type"
    return next(filter(None, map(_why_layer_unsupported, problem.layers)), None)


def why_threads_unsupported(problem: FusedProblem, threads: int) -> str | None:
    fits = threads % 32 == 0 and problem.conv.c <= threads <= 1024
    return None if fits else "threads must be whole warps up to 1024, and at least one for each hidden value"


def kernel(
    problem: FusedProblem,
    target: Target,
    *,
    family: str,
    config: Mapping[str, Any],
    constants: Constants,
    scalar_count: int,
    functors: str = "",
    types: Mapping[str, str] | None = None,
    parameters: Mapping[str, Field] | None = None,
    early_reads: tuple[int, ...] = (),
    blocks_per_sm: int = 1,
    **launch: Any,
) -> KernelSpec:
    (first, second), first_weight = problem.layers, problem.weight_index(0)
    is_fixed, dependent = first.fixed_weight and second.fixed_weight, pdl.constants(target)["PDL"]
    block = ParameterBlock.of(
        {
            **epilogue.parameters(second.epilogue_spec, even=False),
            "scalars": fields.scalars(scalar_count, DType.float32),
            "input": fields.view(INPUT, first.input.strides),
            "first_weight": fields.view(first_weight, first.weight.strides),
            "second_weight": fields.view(WEIGHT, second.weight.strides),
            "hidden_operands": fields.views(first_weight + 1, [operand.strides for operand in first.operands]),
            **(parameters or {}),
        }
    )
    name, threads = f"{family}_{first.input.dtype.cuda_name}", config["threads"]
    source = assemble(
        name=name,
        header=f"gate/{family}.cuh",
        types={"Element": first.input.dtype.cuda_name, **epilogue.types(second.epilogue_spec), **(types or {})},
        constants={
            "PDL": dependent,
            "INPUTS": first.c,
            "HIDDEN": first.k,
            "K": second.k,
            "INPUT_VECTOR": input_vector(problem),
            "HIDDEN_VECTOR": _vector(second.weight),
            "FIXED_WEIGHT": is_fixed,
            "FIRST_HIDDEN_SCALAR": problem.first_scalar(0),
            **constants,
        },
        parameters=block,
        threads=threads,
        blocks_per_sm=blocks_per_sm,
        epilogue=epilogue.functor(second.epilogue_spec, second.k)
        + epilogue.functor(first.epilogue_spec, first.k, "HiddenEpilogue")
        + functors,
    )
    early_reads += (WEIGHT, first_weight) if is_fixed else ()
    return KernelSpec(
        name, family, config, source, block, threads=threads, dependent=dependent, early_reads=early_reads, **launch
    )
