"""An ONNX model as one of ours."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from convsmith.errors import ModelError, Unsupported
from convsmith.frontends import onnx_runtime_operators as contributed
from convsmith.frontends.onnx_cuts import cut, every_node, read_by
from convsmith.frontends.onnx_files import array_of, element_type, library, parsed
from convsmith.frontends.onnx_opsets import upgraded
from convsmith.frontends.onnx_restated import RESTATED, restated
from convsmith.graph.model import Model, Port, refuse_missing, where_to_cut
from convsmith.graph.operation import MAX_OPERATIONS, Operation
from convsmith.graph.operators import OPERATORS, random

_STANDARD = ("", "ai.onnx")
_NO_NAMES = ("", "?", "-1", "None")
_LITERALS = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


def read_onnx(source: Any, outputs: Sequence[str] | None = None) -> Model:
    """From a path, bytes or a ModelProto. With `outputs`, the model ends at those values."""
    path = source if isinstance(source, Path) else None
    proto = parsed("ModelProto", source, "an ONNX model") if isinstance(source, Path | bytes) else source
    origin = str(path or "the ONNX graph")
    opset = next((each.version for each in proto.opset_import if each.domain in _STANDARD), None)
    if not proto.graph.output or not proto.opset_import:
        raise ModelError(f"{origin} is not an ONNX model, or is cut short: it has no outputs or no opset")
    try:
        opset = opset or library().defs.onnx_opset_version()
        return _Reader(path, opset).read(_inlined(proto if outputs is None else cut(proto, outputs), opset).graph)
    except ModelError as error:
        raise type(error)(f"{origin}: {error}") from None


def _inlined(proto: Any, opset: int) -> Any:
    """Also spells out each operator that we lack and that ONNX defines by a function."""
    from onnx import inliner, shape_inference

    try:
        proto = inliner.inline_local_functions(proto) if proto.functions else proto
    except Exception as error:  # it is C++, and raises several kinds
        raise ModelError(f"its functions cannot be inlined: {error}") from None
    lacking = {
        node.op_type for node in every_node(proto.graph) if node.domain in _STANDARD and not is_known(node.op_type)
    }
    if lacking and (defined := sorted(lacking & defined_by_functions())):
        with suppress(Exception):  # the operators are then reported as missing
            typed = shape_inference.infer_shapes(proto)
            for node in every_node(typed.graph):
                if node.op_type in defined and node.domain in _STANDARD:
                    _add_defaults(node, opset)
            return inliner.inline_selected_functions(
                typed, [("", name) for name in defined], inline_schema_functions=True
            )
    return proto


def _add_defaults(node: Any, opset: int) -> None:
    """The inliner drops an attribute that is not given, and the function's nodes would then use their own defaults."""
    given = {each.name for each in node.attribute}
    for name, attribute in library().defs.get_schema(node.op_type, opset).attributes.items():
        if name not in given and attribute.default_value.name:
            node.attribute.append(attribute.default_value)


def defined_by_functions() -> set[str]:
    schemas = (each for each in library().defs.get_all_schemas() if each.domain in _STANDARD)
    return {each.name for each in schemas if each.has_function or each.has_context_dependent_function}


def is_known(operator: str) -> bool:
    return operator in ("Constant", "Upsample", *RESTATED) or (operator in OPERATORS and library().defs.has(operator))


def _text(value: str | bytes) -> str:
    """protobuf gives bytes for a string that is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="replace")


def _name_of(node: Any) -> str:
    return _text(node.name or next(iter(node.output), "") or node.op_type)


class _Reader:
    def __init__(self, path: Path | None, opset: int) -> None:
        self._path, self._opset, self._model = path, opset, Model(files={path.absolute()} if path else set())
        self._missing: list[tuple[str, str]] = []
        self._failing: set[str] = set()  # the nodes that need it, themselves or in their bodies
        self._random_nodes = self._bodies = 0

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
        self._nodes(graph)
        if self._random_nodes:
            model.constants[random.STATE] = random.state_for(0)
            model.operations.insert(0, Operation("RandomKey", random.KEY, [random.STATE], [random.KEY], {}))
        if self._missing:
            nodes = [Operation(n.op_type, _name_of(n), list(read_by(n)), n.output, {}) for n in graph.node]
            refuse_missing(self._missing, where_to_cut(replace(model, operations=nodes), self._failing))
        model.check()
        return model

    def _nodes(self, graph: Any) -> None:
        for node in graph.node:
            name, count = _name_of(node), len(self._missing)
            self._noting(name, self._node, name, node)
            if self._missing[count:]:
                self._failing.add(name)

    def _body(self, graph: Any) -> tuple[dict[str, Any], set[str]]:
        """As operators/control_flow.py takes it, and the names that it reads from outside.

        Its constants join the model's, under new names, since two bodies may each use one name.
        """
        outer, inner = self._model, Model(files=self._model.files)
        self._model, self._bodies = inner, self._bodies + 1
        suffix = f" in body {self._bodies}"
        try:
            for tensor in graph.initializer:
                self._noting(tensor.name, self._constant, _text(tensor.name), tensor)
            self._nodes(graph)
        finally:
            self._model = outer
        outer.constants |= {name + suffix: data for name, data in inner.constants.items()}
        operations = [
            Operation("Identity", name, [name + suffix], [name], {}) for name in inner.constants
        ] + inner.operations
        inputs, outputs = ([_text(each.name) for each in ports] for ports in (graph.input, graph.output))
        read = {*outputs, *(name for each in operations for name in each.inputs)}
        made = {"", *inputs, *(name for each in operations for name in each.outputs)}
        return {"inputs": inputs, "outputs": outputs, "operations": list(map(list, operations))}, read - made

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
        is_standard = is_known(operator)
        if not is_standard and not is_contributed:
            raise Unsupported(operator)
        attributes, captured = dict[str, Any](), set[str]()
        for attribute in node.attribute:
            key, kinds = _text(attribute.name), library().AttributeProto
            if operator == "Constant" and key == "value" and len(outputs) == 1:
                return self._constant(outputs[0], attribute.t)
            if attribute.type == kinds.TENSOR and operator == "ConstantOfShape":
                inputs.append(f"{name} {outputs} value")
                self._constant(inputs[-1], attribute.t)
            elif attribute.type == kinds.GRAPH:
                attributes[key], outside = self._body(attribute.g)
                captured |= outside
            elif attribute.type == kinds.STRINGS:
                attributes[key] = list(map(_text, attribute.strings))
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
        for key in ("output_dtype", "dtype"):
            if code := attributes.pop(key, 0):
                attributes[key] = element_type(code if isinstance(code, int) else 0).name
        if operator in ("If", "Loop"):
            attributes["captured"] = sorted(captured)
            inputs += attributes["captured"]
        if operator in random.NAMES:
            self._random_nodes += 1
            attributes["number"] = self._random_nodes + (
                int(np.float32(attributes.pop("seed", 0)).view(np.uint32)) << 20
            )
            inputs.insert(0, random.KEY)
        operation = Operation(operator, name, inputs, outputs, attributes)
        for each in contributed.restated(operation) if is_contributed else upgraded(operation, self._opset):
            self._model.operations += restated(each)
        return None
