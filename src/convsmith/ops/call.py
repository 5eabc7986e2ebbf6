"""Carries a convolution from its arguments to its launch."""

from collections.abc import Hashable, Sequence
from typing import Any

from convsmith.errors import InvalidProblem
from convsmith.execute.executable import prepare
from convsmith.execute.route import Residence
from convsmith.ops import prepared
from convsmith.ops.arguments import Settings, Statement, state
from convsmith.ops.layers import record_convolution
from convsmith.ops.recording import current_trace
from convsmith.ops.tracing import IDENTITY, as_function, trace
from convsmith.runtime.arrays import LIBRARIES, library_of
from convsmith.runtime.arrays.library import Signature
from convsmith.runtime.overlap import share_elements
from convsmith.settings import current_options
from convsmith.spec.dtype import FLOATS
from convsmith.spec.epilogue import Epilogue
from convsmith.spec.problem import FIRST_OPERAND, OUTPUT
from convsmith.spec.tensor import TensorSpec


def array_names(count: int, has_bias: bool, has_out: bool) -> list[str]:
    """In the order in which a call lists its arrays."""
    names = ["input", "weight", *["out"] * has_out, *["bias"] * has_bias]
    return names + [f"the epilogue's array {number + 1}" for number in range(count - len(names))]


def convolve(settings: tuple[Any, ...], input: Any, weight: Any, bias: Any, epilogue: Any, out: Any) -> Any:
    """`settings` has the fields of Settings."""
    if (recording := current_trace.get()) is not None:
        if out is not None:
            raise InvalidProblem("out is given inside a traced function; return the result, and give out to the engine")
        given = {"input": input, "weight": weight, **({} if bias is None else {"bias": bias})}
        return record_convolution(recording, Settings(*frozen(settings)), given, as_function(epilogue))
    options, chosen_stream = current_options()
    program, operands, numbers = IDENTITY if epilogue is None else trace(epilogue)
    library = LIBRARIES.get(type(input)) or library_of(input, "input")
    stream = library.current_stream(input) if chosen_stream is None else chosen_stream
    arrays = library.autocast([input, weight] if bias is None else [input, weight, bias])
    if out is not None:
        arrays.insert(OUTPUT, out)
    arrays += operands

    signatures: list[Signature] = []
    addresses: list[int] = []
    held: list[Any] = []
    for array in arrays:
        adapter = LIBRARIES.get(type(array))
        if adapter is None:
            adapter = library_of(array, array_names(len(arrays), bias is not None, out is not None)[len(addresses)])
        signature, address = adapter.describe(array, stream, held)
        signatures.append(signature)
        addresses.append(address)

    key = (options, settings, program, bias is not None, out is not None, *signatures)
    try:
        ready = prepared.find(key)
    except TypeError:  # a list where a tuple would do
        key = (options, frozen(settings), *key[2:])
        ready = prepared.find(key)
    ready = ready or _prepare(key, addresses, numbers, stream)
    if out is not None:
        _check_aliasing(ready.tensors, addresses, bias is not None)
    return ready.launch(addresses, OUTPUT, out, numbers, stream, chosen_stream, held)


def frozen(value: Any) -> Any:
    """A hashable equivalent, or else the value's text, which no check accepts."""
    if isinstance(value, list | tuple):
        return tuple(map(frozen, value))
    if hasattr(value, "tolist") and not isinstance(value, type):
        return frozen(value.tolist())
    return value if isinstance(value, Hashable) else repr(value)


def examine(
    settings: tuple[Any, ...], program: Epilogue, names: Sequence[str], signatures: Sequence[Signature]
) -> tuple[Statement, Residence]:
    """Check a call's arguments, and find where its arrays are."""
    infos, residence = prepared.locate(names, signatures, FLOATS)
    return state(Settings(*frozen(settings)), infos, program), residence


def _prepare(
    key: tuple[Any, ...], addresses: Sequence[int], numbers: Sequence[float], stream: int
) -> prepared.Prepared:
    options, settings, program, has_bias, has_out, *signatures = key
    statement, residence = examine(settings, program, array_names(len(signatures), has_bias, has_out), signatures)
    way = prepared.route_to_run(options, residence)
    problem, library = statement.problem, signatures[0][0]
    if has_out:
        _check_aliasing(problem.tensors, addresses, has_bias)  # before tuning launches anything
    executable = prepare(problem, way, options, numbers, stream)
    return prepared.keep(key, executable, library, statement.result, residence, way, problem.tensors)


def _check_aliasing(tensors: Sequence[TensorSpec], addresses: Sequence[int], has_bias: bool) -> None:
    """`out` may be an epilogue operand element for element, and may share no other element."""
    out, at = tensors[OUTPUT], addresses[OUTPUT]
    for index, (spec, address) in enumerate(zip(tensors, addresses, strict=True)):
        same = index == OUTPUT or (index >= FIRST_OPERAND and address == at and spec == out)
        if not same and share_elements(at, out, address, spec):
            name = array_names(len(tensors), has_bias, True)[index]
            raise InvalidProblem(
                f"out ({out}) shares elements with {name} ({spec}), which would be overwritten before they are read; "
                "write to another array"
            )
