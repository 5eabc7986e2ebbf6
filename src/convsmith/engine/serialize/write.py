"""Writes an engine file: a zip of the model, and of its compiled programs with their cubins and packed weights."""

import json
import struct
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any, BinaryIO

from numpy.typing import NDArray

from convsmith.engine.build import Build, Request, Saved
from convsmith.engine.constants import constant_of
from convsmith.engine.program_cache import ProgramCache
from convsmith.engine.serialize import index, table
from convsmith.program.program import Constant, Step
from convsmith.runtime.records import encoded
from convsmith.runtime.store import key_of
from convsmith.spec.dtype import DType
from convsmith.spec.substitution import stored
from convsmith.spec.target import target_named


class _Archive(zipfile.ZipFile):
    """A ZipInfo made from a name has a fixed date, so the same engine gives the same bytes."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, "w")
        self.blobs: list[table.Blob] = []

    def compress(self, name: str, text: str) -> None:
        self.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED)

    def store(self, name: str, content: bytes) -> int:
        """Adds a blob, and returns its index."""
        info = zipfile.ZipInfo(name)
        info.file_size = len(content)
        with self.open(info, "w") as member:
            assert self.fp is not None
            offset = self.fp.tell()
            member.write(content)
        self.blobs.append(table.Blob(name, offset, len(content), info.CRC))
        return len(self.blobs) - 1


def _step_entry(step: Step) -> index.StepEntry:
    launches = [index.LaunchEntry(k.family, dict(k.config), k.multiply_adds, k.precision) for k in step.launches]
    places = (step.tensors, step.addresses, step.written, step.workspace)
    return index.StepEntry(step.label, *places, step.workspace_bytes, launches)


def _program_entry(position: int, build: Build) -> index.ProgramEntry:
    assert build.basis is not None
    digests, steps = [each.digest for each in build.program.constants], list(map(_step_entry, build.program.steps))
    return index.ProgramEntry(position, digests, steps, build.alive_bytes, build.structure, build.notes, build.basis)


def _index(
    programs: ProgramCache, builds: Mapping[Request, Saved | None], arrays: list[NDArray[Any]], cubins: Iterable[str]
) -> index.Index:
    network, numbers = programs.network, {id(data): number for number, data in enumerate(arrays)}
    models = []
    for model in network.models:
        constants = {name: numbers[id(data)] for name, data in model.constants.items()}
        rest = (model.orders, model.structure, model.weights)
        models.append(index.ModelEntry(model.inputs, model.outputs, model.operations, constants, *rest))
    entries: list[index.BuildEntry] = []
    for request, saved in builds.items():
        program = _program_entry(sum(each.program is not None for each in entries), saved[0]) if saved else None
        values = {name: data.hex() for name, data in request.values}
        entries.append(index.BuildEntry(request.inputs, request.outputs, values, program, request.ranges))
    return index.Index(
        index.KIND,
        index.FORMAT,
        import_module("convsmith").__version__,
        encoded(programs.types),
        network.inputs,
        [index.ArrayEntry(data.shape, DType[data.dtype.name]) for data in arrays],
        models,
        entries,
        encoded(replace(programs.bundle, cubins={})) | {"cubins": list(cubins)} if programs.bundle else None,
        network.ranges,
        network.arguments,
    )


def write(file: BinaryIO, programs: ProgramCache) -> None:
    network, bundle, builds = programs.network, programs.bundle, programs.for_saving()
    saved = list(filter(None, builds.values()))
    arrays = list({id(data): data for model in network.models for data in model.constants.values()}.values())
    packed = {constant: contents[constant] for build, contents in saved for constant in build.program.constants}
    sources = {key_of(launch.source): launch.source for build, _ in saved for launch in build.program.launches}
    with _Archive(file) as archive:
        archive.compress(index.INDEX, json.dumps(stored(encoded(_index(programs, builds, arrays, sources)))))
        blob_of, packed_sizes = dict[Constant, int](), {constant.size_bytes for constant in packed}
        for number, data in enumerate(arrays):
            blob = archive.store(f"constants/{number}", content := data.tobytes())
            if len(content) in packed_sizes:  # a weight that packing left as it was is stored once
                blob_of.setdefault(constant_of(content), blob)
        for constant, data in packed.items():
            if constant not in blob_of:
                blob_of[constant] = archive.store(f"packed/{constant.digest}", data.tobytes())
        if not (bundle and saved):
            return
        cubins = {source: archive.store(f"cubins/{key}", bundle.cubins[key]) for key, source in sources.items()}
        for key, source in sources.items():
            archive.compress(f"sources/{key}", source)
        names = [port.name for port in (*network.inputs, *network.outputs)]
        entries = [
            table.Entry(each[0].program, names, asked.ranges, bool(asked.values))
            for asked, each in builds.items()
            if each
        ]
        capability = target_named(bundle.arch).capability
        archive.store(
            index.TABLE, table.encode(capability, archive.blobs, entries, lambda k: cubins[k.source], blob_of)
        )
        archive.comment = table.MAGIC + struct.pack("<2q", archive.blobs[-1].offset, archive.blobs[-1].size_bytes)
