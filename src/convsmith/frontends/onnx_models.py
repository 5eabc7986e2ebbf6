"""An ONNX model as one of ours."""

from pathlib import Path
from typing import Any

import numpy as np

from convsmith.errors import ModelError, Unsupported
from convsmith.frontends import onnx_runtime_operators as contributed
from convsmith.frontends.onnx_files import array_of, element_type, library, parsed
from convsmith.frontends.onnx_opsets import upgraded
from convsmith.graph.model import MAX_OPERATIONS, Model, Operation, Port, refuse_missing
from convsmith.graph.operators import OPERATORS

_STANDARD = ("", "ai.onnx")
_NO_NAMES = ("", "?", "-1", "None")
_LITERALS = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


def read_onnx(source: Any) -> Model:
    """From a path, bytes or a ModelProto."""
    path = source if isinstance(source, Path) else None
    proto = parsed("ModelProto", source, "an ONNX model") if isinstance(source, Path | bytes) else source
    origin = str(path or "the ONNX graph")
    opset = next((each.version for each in proto.opset_import if each.domain in _STANDARD), None)
    if not proto.graph.output or not proto.opset_import:
        raise ModelError(f"{origin} is not an ONNX model, or is cut short: it has no outputs or no opset")
    try:
        return _Reader(path, opset or library().defs.onnx_opset_version()).read(_inlined(proto).graph)
    except ModelError as error:
        raise type(error)(f"{origin}: {error}") from None


def _inlined(proto: Any) -> Any:
    if not proto.functions:
        return proto
    from onnx.inliner import inline_local_functions

    try:
        return inline_local_functions(proto)
    except Exception as error:  # it is C++, and raises several kinds
        raise ModelError(f"its functions cannot be inlined: {error}") from None


def _text(value: str | bytes) -> str:
    """protobuf gives bytes for a string that is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="replace")


class _Reader:
    def __init__(self, path: Path | None, opset: int) -> None:
        self._path, self._opset, self._model = path, opset, Model(files={path.absolute()} if path else set())
        self._missing: list[tuple[str, str]] = []

    def read(self, graph: Any) -> Model:
        model = self._model
        if len(graph.node) > MAX_OPERATIONS:
            raise ModelError(f"it has {len(graph.node)} nodes; the limit is {MAX_OPERATIONS}")
        for tensor in graph.initializer:
            self._noting(tensor.name, self._constant, _text(tensor.name), tensor)
        self._missing += [("a sparse initializer", each.values.name) for each in graph.sparse_initializer]
        for given in graph.input:  # older models list their weights here too
            if _text(given.name) not in model.constants:
                self._noting(given.name, self._port, model.inputs, given)
        for given in graph.output:
            self._noting(given.name, self._port, model.outputs, given)
        for node in graph.node:
            name = _text(node.name or next(iter(node.output), "") or node.op_type)
            self._noting(name, self._node, name, node)
        refuse_missing(self._missing)
        model.check()
        return model

    def _noting(self, name: str, read: Any, *arguments: Any) -> None:
        """Go on past what we lack, so that one error can list it all."""
        try:
            read(*arguments)
        except Unsupported as error:
            self._missing.append((str(error), _text(name)))

    def _constant(self, name: str, tensor: Any) -> None:
        self._model.constants[name] = array_of(tensor, self._path, self._model.files)

    def _port(self, ports: list[Port], given: Any) -> None:
        if given.type.WhichOneof("value") not in ("tensor_type", None):
            raise Unsupported("an input or output that is no tensor")
        described = given.type.tensor_type
        # An open size is a name, or nothing, which exporters write in several ways.
        sizes = tuple(
            d.dim_value
            if d.HasField("dim_value") and d.dim_value >= 0
            else None
            if d.dim_param in _NO_NAMES
            else _text(d.dim_param)
            for d in described.shape.dim
        )
        dtype = element_type(described.elem_type or 1).name
        ports.append(Port(_text(given.name), sizes if described.HasField("shape") else None, dtype))

    def _node(self, name: str, node: Any) -> None:
        operator, inputs, outputs = _text(node.op_type), list(map(_text, node.input)), list(map(_text, node.output))
        is_contributed = node.domain == contributed.DOMAIN and operator in contributed.KNOWN
        if node.domain not in _STANDARD and not is_contributed:
            raise Unsupported(f"{_text(node.domain)}.{operator}")
        is_standard = operator in ("Constant", "Upsample") or (operator in OPERATORS and library().defs.has(operator))
        if not is_standard and not is_contributed:
            raise Unsupported(operator)
        attributes = {}
        for attribute in node.attribute:
            key, kinds = _text(attribute.name), library().AttributeProto
            if operator == "Constant" and key == "value" and len(outputs) == 1:
                return self._constant(outputs[0], attribute.t)
            if attribute.type == kinds.TENSOR and operator == "ConstantOfShape":
                inputs.append(f"{name} {outputs} value")
                self._constant(inputs[-1], attribute.t)
            elif (
                attribute.type in (kinds.FLOAT, kinds.INT, kinds.FLOATS, kinds.INTS, kinds.STRING)
                and not attribute.ref_attr_name
            ):
                value = library().helper.get_attribute_value(attribute)
                attributes[key] = _text(value) if isinstance(value, bytes) else value
            else:
                raise Unsupported(f"{operator} with such an attribute {key!r}")
        if operator == "Constant":
            if len(attributes) != 1 or len(outputs) != 1 or (key := next(iter(attributes))) not in _LITERALS:
                raise Unsupported(f"Constant with the attributes {sorted(attributes)}")
            self._model.constants[outputs[0]] = np.array(attributes[key], _LITERALS[key])
            return None
        if operator == "Cast":
            attributes["to"] = element_type(to if isinstance(to := attributes.get("to"), int) else 0).name
        if code := attributes.pop("output_dtype", 0):
            attributes["output_dtype"] = element_type(code if isinstance(code, int) else 0).name
        operation = Operation(operator, name, inputs, outputs, attributes)
        self._model.operations += (
            contributed.restated(operation) if is_contributed else upgraded(operation, self._opset)
        )
        return None
