"""Reads an engine file of any released format. It runs no pass and generates no source."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.engine.build import Build, Request, Saved
from convsmith.engine.dims import Dim, range_of
from convsmith.engine.network import Network, Types, nested
from convsmith.engine.planner import KernelBundle
from convsmith.engine.serialize import table
from convsmith.engine.serialize.index import FORMAT, INDEX, KIND, TABLE, Index, ModelEntry, ProgramEntry, StepEntry
from convsmith.engine.serialize.safe_zip import all_members, opened
from convsmith.errors import Error, ModelError
from convsmith.graph.model import Model
from convsmith.program.program import Constant, Program, Step
from convsmith.runtime.records import decoded
from convsmith.spec.dtype import DType
from convsmith.spec.sizes import Size
from convsmith.spec.substitution import Restorer
from convsmith.spec.terms import Range


@dataclass(frozen=True)
class EngineFile:
    network: Network
    types: Types
    builds: Mapping[Request, Saved | None]
    bundle: KernelBundle | None


def is_engine(path: Path) -> bool:
    """Whether it begins as one does. An ONNX file cannot."""
    with path.open("rb") as file:
        return file.read(4) == b"PK\3\4"


def _check_structure(structure: Any, outputs: int) -> None:
    if structure is not None:
        nested(structure, [None] * outputs)


def _model(entry: ModelEntry, arrays: list[NDArray[Any]]) -> Model:
    constants = {name: arrays[number] for name, number in entry.constants.items()}
    model = Model(entry.inputs, entry.outputs, entry.operations, constants, entry.orders, entry.structure)
    model.weights = entry.weights
    if not {each.constant for each in model.named_weights().values()} <= {"", *constants}:
        raise ValueError("it names a weight that it does not hold")
    model.check()
    _check_structure(model.structure, len(model.outputs))
    return model


def _fits(step: StepEntry, buffers: int) -> bool:
    return (
        len(step.addresses) == len(step.tensors)
        and len(step.written) == len(step.label.values)
        and all(len(tensor.shape) == len(tensor.strides) for tensor in step.tensors)
        and all(0 <= index < len(step.tensors) for index in step.written)
        and all(0 <= address.buffer < buffers for address in step.addresses)
        and 0 <= step.label.slice[0] < step.label.slice[1]
        and bool(step.label.bridges or step.label.kind != "bridge")
    )


def _saved(
    entry: ProgramEntry, found: table.Decoded, members: Mapping[str, bytes], sources: Mapping[str, str]
) -> Saved:
    """Joins what the index and the table each hold of a program."""
    blobs = zip(entry.digests, found.constants, strict=True)
    contents = {
        Constant(digest, blob.size_bytes): np.frombuffer(members[blob.name], np.uint8) for digest, blob in blobs
    }
    counts = (len(contents), sum(len(step.launches) for step in entry.steps))
    if counts != (len(found.constants), len(found.launches)) or not all(
        _fits(step, len(found.tensors) + 1 + len(contents)) for step in entry.steps
    ):
        raise ValueError("its index and its program table disagree")
    _check_structure(entry.structure, len(found.written))

    rest, steps = iter(found.launches), []
    for step in entry.steps:
        launches = tuple(
            replace(launch, source=sources[cubin.name.removeprefix("cubins/")], **labels._asdict())
            for labels, (cubin, launch) in zip(step.launches, islice(rest, len(step.launches)), strict=True)
        )
        places = (step.tensors, step.addresses, step.written, step.workspace)
        steps.append(Step(None, *places, label=step.label, launches=launches, workspace_bytes=step.workspace_bytes))
    program = Program(found.tensors, found.written, tuple(steps), found.workspace_bytes, tuple(contents))
    return Build(program, entry.alive_bytes, entry.structure, entry.notes, entry.basis), contents


def _serves(build: Build, request: Request, outputs: int) -> bool:
    filled = all(wanted in (None, own) for wanted, own in zip(request.outputs, build.outputs, strict=False))
    return build.inputs == request.inputs and len(build.outputs) == outputs and filled


def _sizes(ranges: Iterable[Range]) -> dict[str, int]:
    dims = (Dim(each.name, min=each.least, max=each.most, opt=each.typical, step=each.step) for each in ranges)
    return {dim.name: Size.within(range_of(dim)) for dim in dims}


def _with_open_sizes(build: Any) -> Any:
    ranges = decoded(tuple[Range, ...], build.get("ranges", []))
    return Restorer(_sizes(ranges))(build) if ranges else build


def _engine_file(index: Index, members: Mapping[str, bytes]) -> EngineFile:
    arrays = [
        np.frombuffer(members[f"constants/{number}"], each.dtype.numpy).reshape(each.shape)
        for number, each in enumerate(index.constants)
    ]
    models = [_model(each, arrays) for each in index.models]
    network = Network(index.inputs, models, ranges=index.ranges, arguments=index.arguments)
    if index.arguments and sorted(index.arguments.inputs) != sorted(port.name for port in index.inputs):
        raise ValueError("its arguments are not its inputs")
    ports = [*network.inputs, *(port for model in network.models for port in (*model.inputs, *model.outputs))]
    counts = {len(each.inputs) for each in index.models} | {len(each.inputs) for each in index.builds}
    if not network.models or counts != {len(network.inputs)} or any(p.dtype not in DType.__members__ for p in ports):
        raise ValueError("it has no model, or its parts disagree on the inputs")
    names = [each.name for each in network.ranges]
    if not _sizes(network.ranges).keys() <= {size for port in network.inputs for size in port.shape or ()} or any(
        each.ranges and [own.name for own in each.ranges] != names for each in index.builds
    ):
        raise ValueError("its parts disagree on the ranges")
    bundle = None
    if index.kit is not None:
        cubins = {key: members[f"cubins/{key}"] for key in index.kit["cubins"]}
        bundle = replace(decoded(KernelBundle, index.kit | {"cubins": {}}), cubins=cubins)

    programs = (
        table.decode(members[TABLE], (_sizes(b.ranges) for b in index.builds if b.program)) if TABLE in members else []
    )
    sources = {name.removeprefix("sources/"): text.decode() for name, text in members.items() if "sources/" in name}
    builds: dict[Request, Saved | None] = {}
    for each in index.builds:
        request = Request(
            tuple(spec.canonical() for spec in each.inputs),
            tuple(spec and spec.canonical() for spec in each.outputs),
            tuple((p.name, bytes.fromhex(each.values[p.name])) for p in network.inputs if p.name in each.values),
            each.ranges,
        )
        saved = _saved(each.program, programs[each.program.position], members, sources) if each.program else None
        if saved and (bundle is None or not _serves(saved[0], request, len(network.outputs))):
            raise ValueError("a program is not for the inputs that it is listed under")
        builds[request] = saved
    return EngineFile(network, Types.checked(**index.types), builds, bundle)


def read(path: Path, content: bytes | None = None) -> EngineFile:
    """Given the file's `content`, the path only names it in messages."""
    with opened(path, "convsmith engine", content) as archive:
        index = json.loads(archive.read(INDEX)) if INDEX in archive.namelist() else {}
        if index.get("kind") != KIND:
            raise ModelError(f"{path} is a zip file, but no convsmith engine; `convsmith build` makes one from a model")
        if index["format"] not in range(1, FORMAT + 1):
            raise ModelError(
                f"{path} has format {index['format']!r}, from convsmith {index.get('release')}, and this release "
                f"reads up to {FORMAT}; upgrade convsmith, or build the engine again"
            )
        members = all_members(archive, path if content is None else None)
        try:
            return _engine_file(
                decoded(Index, index | {"builds": list(map(_with_open_sizes, index["builds"]))}), members
            )
        except Error as error:
            raise ModelError(f"{path}: {error}") from None
