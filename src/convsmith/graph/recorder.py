"""Writes a model one operation at a time, and works out each result's shape and type on the way."""

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from convsmith.cpu.elementwise import unbroadcast
from convsmith.errors import ModelError
from convsmith.graph.model import Model, Port
from convsmith.graph.operation import MAX_OPERATIONS, Operation, lower
from convsmith.graph.tensor import Builder, Tensor
from convsmith.graph.views import Shape
from convsmith.spec.dtype import DType
from convsmith.spec.sizes import expression_of
from convsmith.spec.substitution import stored


def _port(name: str, shape: Shape, dtype: DType) -> Port:
    sizes = map(expression_of, shape)
    return Port(name, tuple(size if isinstance(size, int | str) else None for size in sizes), dtype.name)


class Recorder:
    """Values go by their names."""

    def __init__(self) -> None:
        self.model = Model(weights={})
        self.tensors: dict[str, Tensor] = {}
        self._builder = Builder()

    def _fresh(self, stem: str) -> str:
        return stem if stem not in self.tensors else f"{stem}:{len(self.tensors)}"

    def input(self, name: str, shape: Shape, dtype: DType) -> str:
        self.model.inputs.append(_port(name, shape, dtype))
        self.tensors[name] = self._builder.input(name, shape, dtype)
        return name

    def constant(self, data: NDArray[Any], name: str = "constant") -> str:
        """Of a broadcast, only the distinct elements are stored."""
        kept = unbroadcast(data).copy() if 0 < unbroadcast(data).size < data.size else data
        self.model.constants[name := self._fresh(name)] = kept
        self.tensors[name] = self._builder.constant(kept)
        return name if kept is data else self.call("Expand", name, [name], shape=list(data.shape))

    def call(self, operator: str, name: str, inputs: Sequence[str | None], **attributes: Any) -> str:
        return self.several(operator, 1, name, inputs, attributes)[0]

    def several(
        self, operator: str, count: int, name: str, inputs: Sequence[str | None], attributes: Mapping[str, Any]
    ) -> list[str]:
        """The first `count` results of one operation."""
        if len(self.model.operations) == MAX_OPERATIONS:
            raise ModelError(f"the model has more nodes than the limit, {MAX_OPERATIONS}")
        outputs = [self._fresh(f"{name} result {number}" if number else name) for number in range(count)]
        operation = Operation(operator, name, [each or "" for each in inputs], outputs, attributes)
        lower(operation, self._builder, self.tensors)
        self.model.operations.append(operation._replace(attributes=stored(attributes)))
        return outputs

    def output(self, value: str, name: str) -> str:
        name = self.call("Identity", name, [value])
        self.model.outputs.append(_port(name, self.tensors[name].shape, self.tensors[name].dtype))
        return name
