"""The cache of eager calls that are ready to launch. It has two tables, and every key begins with the call's options.

`prepared` is keyed by everything that a call's program depends on. The first call with a key checks its arguments,
chooses kernels and compiles them. Later calls only read their arrays' addresses, allocate and launch.

`shortcuts` is for PyTorch, whose own convolution costs the host very little. It maps keys that are quicker to make to
functions that do the rest of a call: a launch, or an autograd function from ops/autograd.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from convsmith.errors import InvalidProblem
from convsmith.execute.executable import Executable
from convsmith.execute.route import Residence, Route, route
from convsmith.program.program import Launcher
from convsmith.runtime.arrays import LIBRARIES
from convsmith.runtime.arrays.library import Allocator, ArrayInfo, Library, Shortcut, Signature
from convsmith.runtime.arrays.lifetimes import hold_until_done
from convsmith.runtime.arrays.symbol import Symbols
from convsmith.runtime.gpu import Gpu, current_ordinal
from convsmith.settings import Options
from convsmith.spec.dtype import DType
from convsmith.spec.tensor import TensorSpec

Key = tuple[Any, ...]
_MAX_ENTRIES = 4096  # in each table
Entry = TypeVar("Entry")
# A caller's graph writes to these at each replay, and nothing tells us when that graph is gone.
_captured_workspaces: list[Any] = []


@dataclass(frozen=True, slots=True)
class Prepared:
    run: Launcher
    library: Library
    new_result: Allocator
    new_workspace: Allocator | None
    gpu: Gpu | None  # that holds the arrays
    roaming_from: int | None  # for host arrays that follow the current GPU: the one that was current
    tensors: tuple[TensorSpec, ...]
    shortcut: Shortcut | None

    def launch(
        self,
        addresses: list[int],
        result_index: int,
        out: Any,
        scalars: Sequence[float],
        stream: int,
        chosen_stream: int | None,
        held: list[Any],
    ) -> Any:
        """Without an `out`, `addresses` lacks the result's."""
        if out is None:
            result, address = self.new_result(chosen_stream)
            addresses.insert(result_index, address)
        if self.new_workspace:
            workspace, address = self.new_workspace(chosen_stream)  # it must outlive the launch
            addresses.append(address)
            if self.gpu and not self.library.reserves_for_graphs and self.gpu.is_capturing(stream):
                _captured_workspaces.append(workspace)
        self.run(addresses, scalars, stream)
        if held and self.gpu:
            hold_until_done(self.gpu, stream, held)
        if out is None:
            return self.library.present(result)
        LIBRARIES[type(out)].note_write(out, held)
        return out


prepared: dict[Key, Prepared] = {}
shortcuts: dict[Key, Callable[..., Any]] = {}


def find(key: Key) -> Prepared | None:
    found = prepared.get(key)
    return None if found and found.roaming_from is not None and found.roaming_from != current_ordinal() else found


def locate(
    names: Sequence[str], signatures: Sequence[Signature], types: Sequence[DType]
) -> tuple[dict[str, ArrayInfo], Residence]:
    """A call's arrays, the input first, and where they are."""
    infos = {name: each[0].interpret(each, name, types) for name, each in zip(names, signatures, strict=True)}
    real = [name for name, each in zip(names, signatures, strict=True) if not isinstance(each[0], Symbols)]
    for name in real[1:]:
        if infos[name].gpu != infos[real[0]].gpu:
            places = f"{name} is on {infos[name].place}, but {real[0]} is on {infos[real[0]].place}"
            raise InvalidProblem(f"{places}; all arrays must be on one device")
    gpu = infos[real[0]].gpu if real else None
    return infos, Residence(gpu, signatures[0][0].host_arrays_use_gpu, symbolic=len(real) < len(names))


def route_to_run(options: Options, residence: Residence) -> Route:
    if residence.symbolic:
        raise InvalidProblem(
            "an argument is a symbol, which has no data to convolve; symbols are for compile, explain and tune"
        )
    return route(options, residence)


def keep(
    key: Key,
    executable: Executable,
    library: Library,
    result: TensorSpec,
    residence: Residence,
    way: Route,
    tensors: tuple[TensorSpec, ...],
) -> Prepared:
    workspace = TensorSpec.dense([executable.workspace_bytes // 4], DType.float32)
    ready = Prepared(
        executable.run,
        library,
        library.allocator(result, residence.gpu),
        library.allocator(workspace, residence.gpu) if workspace.size else None,
        None if residence.gpu is None else way.gpu,
        way.gpu.ordinal if way.gpu and way.copies and ":" not in key[0].device else None,
        tensors,
        library.shortcut(executable.run, result, workspace, residence.gpu),
    )
    if executable.tuned:
        forget_untuned()
    if not executable.provisional:
        enter(prepared, key, ready)
    return ready


def keep_shortcut(key: Key, short_key: Key) -> None:
    if (known := prepared.get(key)) and known.shortcut and known.roaming_from is None:
        enter(shortcuts, short_key, known.shortcut)


def enter(table: dict[Key, Entry], key: Key, entry: Entry) -> None:
    """A full table loses its oldest quarter. Other threads may be reading it, or dropping the same entries."""
    if len(table) >= _MAX_ENTRIES:
        for old in list(table)[: _MAX_ENTRIES // 4]:
            table.pop(old, None)
    table[key] = entry


def forget_untuned() -> None:
    """Makes the calls that use saved tuning results look them up again."""
    for table in (prepared, shortcuts):
        for key in list(table):
            if key[0].tune == "off":
                table.pop(key, None)
