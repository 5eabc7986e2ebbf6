"""An operator is one function. Its parameters are its inputs, in order, and its attributes, by name."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from convsmith.errors import InvalidProblem, Unsupported
from convsmith.graph.tensor import Builder, Tensor

F = TypeVar("F", bound=Callable[..., Any])
_MAX_STATIC_ELEMENTS = 1 << 16


class Operator:
    """A `static` parameter arrives as a number or a list, whether the model gives it as an attribute or as an input.

    A parameter named `builder` or `output_count` is filled in.
    """

    def __init__(self, function: Callable[..., Any], static: Collection[str], reads_values: bool) -> None:
        self._function, self._static, self.reads_values = function, static, reads_values
        self._signature = inspect.signature(function)
        self._names = list(self._signature.parameters)

    def is_static(self, position: int) -> bool:
        return position < len(self._names) and self._names[position] in self._static

    def lower(
        self, builder: Builder, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any], output_count: int
    ) -> Sequence[Tensor]:
        given = [self._known(each, i) if each and self.is_static(i) else each for i, each in enumerate(inputs)]
        filled = {"builder": builder, "output_count": output_count}
        named = {**attributes, **{name: value for name, value in filled.items() if name in self._names}}
        if unknown := sorted(named.keys() - self._names):
            raise Unsupported(f"convsmith does not know its attribute {unknown[0]!r}")
        while given and given[-1] is None:
            given.pop()
        try:
            self._signature.bind(*given, **named)
        except TypeError as error:
            raise InvalidProblem(f"its inputs and attributes do not fit the operator: {error}") from None
        results = self._function(*given, **named)
        return [results] if isinstance(results, Tensor) else list(results)

    def _known(self, tensor: Tensor, position: int) -> Any:
        data = tensor.value.data
        if data is None or data.size > _MAX_STATIC_ELEMENTS:
            raise Unsupported(f"its {self._names[position]} depends on a layer's values; it must be a short constant")
        return data.tolist() if tensor.dtype.is_integer or data.dtype.hasobject else data.astype(float).tolist()


OPERATORS: dict[str, Operator] = {}


def operator(name: str, static: Collection[str] = (), reads_values: bool = True) -> Callable[[F], F]:
    def register(function: F) -> F:
        OPERATORS[name] = Operator(function, static, reads_values)
        return function

    return register


def listed(value: Any) -> list[Any]:
    """Exporters often give a scalar for a list of one, and the reverse."""
    return list(value) if isinstance(value, list | tuple) else [value]


def chosen(attribute: str, value: Any, choices: Mapping[Any, Any]) -> Any:
    if value not in choices:
        raise InvalidProblem(f"{attribute} is {value!r}; it must be one of {', '.join(map(repr, choices))}")
    return choices[value]
