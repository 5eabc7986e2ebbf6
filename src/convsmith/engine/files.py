"""The engine file: a zip of engine.json, the constants as raw little-endian bytes, and the cubins."""

import json
import zipfile
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from convsmith.engine.archives import opened
from convsmith.engine.build import Request
from convsmith.engine.kit import Kit
from convsmith.engine.network import Network, Types, nested
from convsmith.errors import Error, ModelError
from convsmith.graph.model import Model, Operation, Port
from convsmith.spec.dtype import DType
from convsmith.spec.tensor import TensorSpec

FORMAT = 1
_KIND, _INDEX = "convsmith engine", "engine.json"


@dataclass(frozen=True)
class Contents:
    network: Network
    types: Types
    requests: list[Request]
    kit: Kit | None


def _spec_fields(spec: TensorSpec | None) -> Any:
    return spec and {
        **{name: getattr(spec, name) for name in ("shape", "strides", "alignment_bytes")},
        "dtype": spec.dtype.name,
    }


def write(file: BinaryIO, contents: Contents) -> None:
    network, types, kit = contents.network, contents.types, contents.kit
    arrays = list({id(data): data for model in network.models for data in model.constants.values()}.values())
    numbers = {id(data): number for number, data in enumerate(arrays)}
    named = {name: value.name if isinstance(value, DType) else value for name, value in types._asdict().items()}
    index = {
        "kind": _KIND,
        "format": FORMAT,
        "release": import_module("convsmith").__version__,
        "types": {name: value for name, value in named.items() if value or name != "ranges"},
        "inputs": [port._asdict() for port in network.inputs],
        "constants": [{"shape": data.shape, "dtype": data.dtype.name} for data in arrays],
        "models": [
            {
                "inputs": [port._asdict() for port in model.inputs],
                "outputs": [port._asdict() for port in model.outputs],
                "operations": [operation._asdict() for operation in model.operations],
                "constants": {name: numbers[id(data)] for name, data in model.constants.items()},
                "orders": model.orders,
                "structure": model.structure,
            }
            for model in network.models
        ],
        "builds": [
            {
                "inputs": list(map(_spec_fields, request.inputs)),
                "outputs": list(map(_spec_fields, request.outputs)),
                "values": {name: data.hex() for name, data in request.values},
            }
            for request in contents.requests
        ],
        "kit": kit and vars(kit) | {"cubins": sorted(kit.cubins)},
    }
    with zipfile.ZipFile(file, "w") as archive:
        # A ZipInfo made so has a fixed date, and the same engine gives the same bytes.
        archive.writestr(zipfile.ZipInfo(_INDEX), json.dumps(index), zipfile.ZIP_DEFLATED)
        for number, data in enumerate(arrays):
            archive.writestr(zipfile.ZipInfo(f"constants/{number}"), data.tobytes())
        for key, cubin in sorted(kit.cubins.items()) if kit else ():
            archive.writestr(zipfile.ZipInfo(f"cubins/{key}"), cubin, zipfile.ZIP_DEFLATED)


def is_engine(path: Path) -> bool:
    """Whether it begins as one does. An ONNX file cannot."""
    with path.open("rb") as file:
        return file.read(4) == b"PK\3\4"


def _of_kind(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{value!r:.40} is not of the right kind")
    return value


def _each(values: Any, kind: Any) -> tuple[Any, ...]:
    return tuple(_of_kind(value, kind) for value in _of_kind(values, list))


def _port(fields: dict[str, Any]) -> Port:
    shape = None if fields["shape"] is None else _each(fields["shape"], int | str | None)
    return Port(_of_kind(fields["name"], str), shape, DType[fields["dtype"]].name)


def _spec(fields: dict[str, Any]) -> TensorSpec:
    shape, strides = _each(fields["shape"], int), _each(fields["strides"], int)
    return TensorSpec(shape, strides, DType[fields["dtype"]], _of_kind(fields["alignment_bytes"], int)).canonical()


def _model(fields: dict[str, Any], arrays: list[NDArray[Any]]) -> Model:
    operations = [
        Operation(
            _of_kind(o["operator"], str),
            _of_kind(o["name"], str),
            _each(o["inputs"], str),
            _each(o["outputs"], str),
            {**o["attributes"]},
        )
        for o in fields["operations"]
    ]
    model = Model(
        list(map(_port, fields["inputs"])),
        list(map(_port, fields["outputs"])),
        operations,
        {name: arrays[number] for name, number in fields["constants"].items()},
        {name: _each(order, int) for name, order in fields["orders"].items()},
        fields["structure"],
    )
    model.check()
    if model.structure is not None:
        nested(model.structure, list(model.outputs))
    return model


def _contents(index: dict[str, Any], archive: zipfile.ZipFile) -> Contents:
    arrays = [
        np.frombuffer(archive.read(f"constants/{number}"), DType[each["dtype"]].numpy).reshape(each["shape"])
        for number, each in enumerate(index["constants"])
    ]
    network = Network(list(map(_port, index["inputs"])), [_model(each, arrays) for each in index["models"]])
    requests = [
        Request(
            tuple(map(_spec, each["inputs"])),
            tuple(fields and _spec(fields) for fields in each["outputs"]),
            tuple(
                (port.name, bytes.fromhex(each["values"][port.name]))
                for port in network.inputs
                if port.name in each["values"]
            ),
        )
        for each in index["builds"]
    ]
    counts = {len(model.inputs) for model in network.models}
    if counts != {len(network.inputs)} or any(len(each.inputs) not in counts for each in requests):
        raise ValueError("it has no model, or its parts disagree on the number of inputs")
    kit = None
    if (fields := index["kit"]) is not None:
        cubins = {key: archive.read(f"cubins/{key}") for key in fields["cubins"]}
        gpu, compiler = (fields["arch"], fields["gpu"], fields["sm_count"], fields["l2_bytes"]), fields.get("nvrtc")
        kit = Kit(*gpu, {**fields["answers"]}, cubins, None if compiler is None else _each(compiler, int))
        if not kit.is_well_formed():
            raise ValueError("its GPU or its choices are malformed")
    return Contents(network, Types.checked(**index["types"]), requests, kit)


def read(path: Path, content: bytes | None = None) -> Contents:
    with opened(path, "convsmith engine", content) as archive:
        index = json.loads(archive.read(_INDEX)) if _INDEX in archive.namelist() else {}
        if index.get("kind") != _KIND:
            raise ModelError(f"{path} is a zip file, but no convsmith engine; `convsmith build` makes one from a model")
        if index["format"] != FORMAT:
            raise ModelError(
                f"{path} has format {index['format']!r}, from convsmith {index.get('release')}, and this release "
                f"reads {FORMAT}; upgrade convsmith, or build the engine again"
            )
        try:
            return _contents(index, archive)
        except Error as error:
            raise ModelError(f"{path}: {error}") from None
