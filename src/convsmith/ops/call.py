"""Carries a call from its arguments to its launch.

A call is keyed by everything that its plan depends on. The first with a key checks, selects and compiles; the later
ones only read their arrays' addresses, allocate and launch.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from convsmith.errors import InvalidProblem
from convsmith.execute.executable import prepare
from convsmith.execute.route import Residence, route
from convsmith.ops.arguments import Settings, Statement, state
from convsmith.ops.tracing import IDENTITY, trace
from convsmith.runtime.arrays import LIBRARIES, library_of
from convsmith.runtime.arrays.library import Allocator, Signature
from convsmith.runtime.arrays.lifetimes import hold_until_done
from convsmith.runtime.arrays.symbol import Symbols
from convsmith.runtime.device import Launcher
from convsmith.runtime.gpu import Gpu, current_ordinal
from convsmith.runtime.overlap import share_elements
from convsmith.settings import Options, current_options
from convsmith.spec.dtype import DType
from convsmith.spec.epilogue import Epilogue
from convsmith.spec.problem import FIRST_OPERAND, OUTPUT
from convsmith.spec.tensor import TensorSpec

_MAX_PREPARED = 4096


@dataclass(frozen=True, slots=True)
class _Prepared:
    run: Launcher
    new_result: Allocator
    new_workspace: Allocator | None
    gpu: Gpu | None  # that holds the arrays
    roaming_from: int | None  # for host arrays that follow the current GPU: the one that was current
    extents: tuple[tuple[str, TensorSpec, int, int], ...]  # each buffer's name, spec, first and last byte


_prepared: dict[tuple[Any, ...], _Prepared] = {}


def array_names(count: int, has_bias: bool, has_out: bool) -> list[str]:
    """In the order in which a call lists its arrays."""
    names = ["input", "weight", *["out"] * has_out, *["bias"] * has_bias]
    return names + [f"the epilogue's array {number + 1}" for number in range(count - len(names))]


def convolve(settings: tuple[Any, ...], input: Any, weight: Any, bias: Any, epilogue: Any, out: Any) -> Any:
    """`settings` has the fields of Settings."""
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
        prepared = _prepared.get(key)
    except TypeError:  # a list where a tuple would do
        key = (options, frozen(settings), *key[2:])
        prepared = _prepared.get(key)
    if prepared is None or (prepared.roaming_from is not None and prepared.roaming_from != current_ordinal()):
        prepared = _prepare(key, addresses, numbers, stream)

    if out is None:
        result, address = prepared.new_result(chosen_stream)
        addresses.insert(OUTPUT, address)
    else:
        _check_aliasing(prepared.extents, addresses)
    if prepared.new_workspace:
        workspace, address = prepared.new_workspace(chosen_stream)  # noqa: RUF059 (it must outlive the launch)
        addresses.append(address)
    prepared.run(addresses, numbers, stream)
    if held and prepared.gpu:
        hold_until_done(prepared.gpu, stream, held)
    if out is None:
        return library.present(result)
    LIBRARIES[type(out)].note_write(out)
    return out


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
    infos = {name: each[0].interpret(each, name) for name, each in zip(names, signatures, strict=True)}
    real = [name for name, each in zip(names, signatures, strict=True) if not isinstance(each[0], Symbols)]
    for name in real[1:]:
        if infos[name].gpu != infos[real[0]].gpu:
            places = f"{name} is on {infos[name].place}, but {real[0]} is on {infos[real[0]].place}"
            raise InvalidProblem(f"{places}; all arrays must be on one device")
    gpu = infos[real[0]].gpu if real else None
    residence = Residence(gpu, signatures[0][0].host_arrays_use_gpu, symbolic=len(real) < len(names))
    return state(Settings(*frozen(settings)), infos, program), residence


def _prepare(key: tuple[Any, ...], addresses: Sequence[int], numbers: Sequence[float], stream: int) -> _Prepared:
    options, settings, program, has_bias, has_out, *signatures = key
    statement, residence = examine(settings, program, array_names(len(signatures), has_bias, has_out), signatures)
    if residence.symbolic:
        raise InvalidProblem("an argument is a symbol, which has no data to convolve; symbols are for explain and tune")
    problem, library = statement.problem, signatures[0][0]
    extents = tuple(
        (name, spec, spec.reach[0] * spec.dtype.size_bytes, (spec.reach[1] + 1) * spec.dtype.size_bytes - 1)
        for name, spec in zip(array_names(len(problem.tensors), has_bias, True), problem.tensors, strict=True)
    )
    if has_out:
        _check_aliasing(extents, addresses)  # before tuning launches anything

    way = route(options, residence)
    executable = prepare(problem, way, options, numbers, stream)
    workspace = TensorSpec.dense([executable.workspace_bytes // 4], DType.float32)
    prepared = _Prepared(
        executable.run,
        library.allocator(statement.result, residence.gpu),
        library.allocator(workspace, residence.gpu) if workspace.size else None,
        None if residence.gpu is None else way.gpu,
        way.gpu.ordinal if way.gpu and way.copies and ":" not in options.device else None,
        extents,
    )
    if executable.tuned:
        forget_untuned()
    if not executable.provisional:
        if len(_prepared) >= _MAX_PREPARED:
            _prepared.clear()
        _prepared[key] = prepared
    return prepared


def forget_untuned() -> None:
    """Make calls that take saved results look again."""
    for key in list(_prepared):
        options: Options = key[0]
        if options.tune == "off":
            _prepared.pop(key, None)


def _check_aliasing(extents: Sequence[tuple[str, TensorSpec, int, int]], addresses: Sequence[int]) -> None:
    """`out` may be an epilogue operand element for element, and may share no other element."""
    _, out, first, last = extents[OUTPUT]
    at = addresses[OUTPUT]
    for index, (name, spec, its_first, its_last) in enumerate(extents):
        address = addresses[index]
        if index == OUTPUT or address + its_last < at + first or at + last < address + its_first:
            continue
        if not (index >= FIRST_OPERAND and address == at and spec == out) and share_elements(at, out, address, spec):
            raise InvalidProblem(
                f"out ({out}) shares elements with {name} ({spec}), which would be overwritten before they are read; "
                "write to another array"
            )
