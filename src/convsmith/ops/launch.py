"""Launches a convolution on arrays as they are. The first call of a kind checks, selects and compiles."""

from collections.abc import Hashable, Sequence
from typing import Any

from convsmith.errors import InvalidProblem
from convsmith.execute.executable import prepare, program_for
from convsmith.execute.route import Residence
from convsmith.ops import call_cache
from convsmith.ops.arguments import Statement, state
from convsmith.ops.directions import OPERATORS, Settings
from convsmith.ops.trace_epilogue import Traced
from convsmith.runtime.arrays import LIBRARIES, library_of
from convsmith.runtime.arrays.library import Library, Signature
from convsmith.runtime.overlap import share_elements
from convsmith.settings import Options
from convsmith.spec.conv import FIRST_OPERAND, OUTPUT
from convsmith.spec.dtype import CONV_TYPES
from convsmith.spec.expression import Expression
from convsmith.spec.tensor import TensorSpec


def array_names(settings: tuple[Any, ...], count: int, has_bias: bool, has_out: bool) -> list[str]:
    """In the order in which a call lists its arrays."""
    names = list(OPERATORS[Settings(*settings).operator].operands)
    names += [name for name, given in (("out", has_out), ("bias", has_bias)) if given]
    return names + [f"the epilogue's array {number + 1}" for number in range(count - len(names))]


def launch(
    options: Options,
    chosen_stream: int | None,
    settings: tuple[Any, ...],
    library: Library,
    arrays: list[Any],
    epilogue: Traced,
    out: Any,
    short_key: call_cache.Key | None = None,
) -> Any:
    """`arrays` holds the operator's two, the first of which is the library's, and perhaps a bias.

    A caller that knows more can give a `short_key`, by which it will find the prepared call's shortcut.
    """
    (expression, operands, scalars), has_bias, has_out = epilogue, len(arrays) > 2, out is not None
    stream = library.current_stream(arrays[0]) if chosen_stream is None else chosen_stream
    if has_out:
        arrays.insert(OUTPUT, out)
    arrays += operands

    signatures: list[Signature] = []
    addresses: list[int] = []
    held: list[Any] = []
    for array in arrays:
        adapter = LIBRARIES.get(type(array))
        if adapter is None:
            adapter = library_of(array, array_names(settings, len(arrays), has_bias, has_out)[len(addresses)])
        signature, address = adapter.describe(array, stream, held)
        signatures.append(signature)
        addresses.append(address)

    key = (options, settings, expression, has_bias, has_out, *signatures)
    try:
        ready = call_cache.find(key)
    except TypeError:  # a list where a tuple would do
        key = (options, frozen(settings), *key[2:])
        ready = call_cache.find(key)
    ready = ready or _prepare(key, addresses, scalars, stream)
    if short_key:
        call_cache.keep_shortcut(key, short_key)
    if has_out:
        _check_aliasing(settings, ready.tensors, addresses, has_bias)
    return ready.launch(addresses, OUTPUT, out, scalars, stream, chosen_stream, held)


def frozen(value: Any) -> Any:
    """A hashable equivalent, or else the value's text, which no check accepts."""
    if isinstance(value, list | tuple):
        return tuple(map(frozen, value))
    if hasattr(value, "tolist") and not isinstance(value, type):
        return frozen(value.tolist())
    return value if isinstance(value, Hashable) else repr(value)


def examine(
    settings: tuple[Any, ...], expression: Expression, names: Sequence[str], signatures: Sequence[Signature]
) -> tuple[Statement, Residence]:
    """Check a call's arguments, and find where its arrays are."""
    infos, residence = call_cache.locate(names, signatures, CONV_TYPES)
    return state(Settings(*frozen(settings)), infos, expression), residence


def _prepare(
    key: tuple[Any, ...], addresses: Sequence[int], scalars: Sequence[float], stream: int
) -> call_cache.Prepared:
    options, settings, expression, has_bias, has_out, *signatures = key
    names = array_names(settings, len(signatures), has_bias, has_out)
    statement, residence = examine(settings, expression, names, signatures)
    way = call_cache.route_to_run(options, residence)
    problem, library = statement.problem, signatures[0][0]
    if has_out:
        _check_aliasing(settings, problem.tensors, addresses, has_bias)  # before tuning launches anything
    executable = prepare(program_for(problem, way), problem.tensors, way, options, scalars, stream)
    return call_cache.keep(key, executable, library, statement.result, residence, way, problem.tensors)


def _check_aliasing(
    settings: tuple[Any, ...], tensors: Sequence[TensorSpec], addresses: Sequence[int], has_bias: bool
) -> None:
    """`out` may be an epilogue operand element for element, and may share no other element."""
    out, at = tensors[OUTPUT], addresses[OUTPUT]
    for index, (spec, address) in enumerate(zip(tensors, addresses, strict=True)):
        same = index == OUTPUT or (index >= FIRST_OPERAND and address == at and spec == out)
        if not same and share_elements(at, out, address, spec):
            name = array_names(settings, len(tensors), has_bias, True)[index]
            raise InvalidProblem(
                f"out ({out}) shares elements with {name} ({spec}), which would be overwritten before they are read; "
                "write to another array"
            )
