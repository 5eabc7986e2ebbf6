"""What an engine is made from: a model, or one for each shape that it was traced with, and the types to run it in."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from numbers import Integral
from typing import Any, NamedTuple

from convsmith.engine.arguments import Arguments
from convsmith.engine.new_weights import Weights, with_weights
from convsmith.errors import InvalidProblem
from convsmith.graph.model import Model, Port, named_sizes
from convsmith.graph.views import Shape
from convsmith.spec.dtype import FLOATS, DType, as_dtype, checked_precision
from convsmith.spec.sizes import Size, is_open
from convsmith.spec.terms import Range

_COMPUTING_TYPES = (*FLOATS, DType.int8, DType.float8_e4m3fn)


class Types(NamedTuple):
    dtype: DType | None = None
    io_dtype: DType | None = None
    precision: str = "full"
    keep_float32: tuple[str, ...] = ()
    ranges: tuple[tuple[str, float, float], ...] = ()  # from calibration: each value's name and quantised range
    seed: int | None = None  # of the random operators

    @classmethod
    def checked(
        cls, dtype: Any, io_dtype: Any, precision: Any, keep_float32: Any, ranges: Any = (), seed: Any = None
    ) -> "Types":
        checked_precision(precision)
        names = (
            tuple(keep_float32)
            if isinstance(keep_float32, Iterable) and not isinstance(keep_float32, str)
            else (keep_float32,)
        )
        if not all(isinstance(name, str) for name in names):
            raise InvalidProblem(f"keep_float32 is {keep_float32!r}; it must hold the names of nodes")
        inner = None if dtype is None else as_dtype(dtype, "dtype", _COMPUTING_TYPES)
        outer = None if io_dtype is None else as_dtype(io_dtype, "io_dtype")
        spans = tuple((str(name), float(low), float(high)) for name, low, high in ranges)
        if not all(-math.inf < low <= 0 <= high < math.inf for _, low, high in spans):
            raise InvalidProblem("a calibrated range is not finite, or does not hold zero")
        if seed is not None and not isinstance(seed, Integral):
            raise InvalidProblem(f"seed is {seed!r}; it must be an integer")
        return cls(inner, outer, precision, names, spans, None if seed is None else int(seed))

    def at_the_edge(self, dtype: DType) -> DType:
        """The type in which the caller gives or gets a value of the model."""
        return self.io_dtype or dtype if dtype in FLOATS else dtype

    def kept(self, model: Model) -> set[str]:
        """A name stands for the node of that name or result, and for all in a module or scope of that name."""
        kept: set[str] = set()
        for name in self.keep_float32:
            scopes = (f"{name}.", f"{name.rstrip('/')}/")
            found = {
                o.name for o in model.operations if name == o.name or name in o.outputs or o.name.startswith(scopes)
            }
            if not name or not found:
                near = get_close_matches(name, {o.name for o in model.operations}, 3, 0)
                raise InvalidProblem(
                    f"keep_float32 names {name!r}, which is no node of the model; the nearest are {near}, "
                    "and explain() lists them all"
                )
            kept |= found
        return kept


def why_shapes_unsupported(ports: Sequence[Port], shapes: Sequence[Shape]) -> str | None:
    """Why inputs of these shapes do not suit the ports, if they do not."""
    named: dict[str, int] = {}
    for port, shape in zip(ports, shapes, strict=True):
        if port.shape is None:
            continue
        if len(shape) != len(port.shape) or any(
            isinstance(a, int) and a != b for a, b in zip(port.shape, shape, strict=True)
        ):
            return f"input {port.name!r} has shape {shape}, but the model takes {port}"
        for label, size in zip(port.shape, shape, strict=True):
            if isinstance(label, str) and named.setdefault(label, size) != size:
                return f"input {port.name!r} has shape {shape}, but {label!r} is already {named[label]} ({port})"
    return None


def opened_shapes(ports: Sequence[Port], shapes: Sequence[Shape], ranges: Sequence[Range]) -> list[Shape]:
    """With an open size wherever a port has the name of one of the ranges."""
    sizes: dict[object, int] = {each.name: Size.within(each) for each in ranges}
    pairs = zip(ports, shapes, strict=True)
    return [tuple(map(sizes.get, port.shape, shape)) if port.shape else shape for port, shape in pairs]


@dataclass
class Network:
    inputs: list[Port]
    models: list[Model]  # never empty
    trace: Callable[[Sequence[Shape]], Model] | None = None  # for further shapes
    nest: Callable[[list[Any]], Any] | None = field(default=None, repr=False)  # the outputs, as the original does
    new_weights: Weights = field(default_factory=dict, repr=False)  # that replace those which a later trace finds
    ranges: tuple[Range, ...] = ()  # of those named sizes of the inputs that have one
    arguments: Arguments | None = None  # of a module or a function
    # The network for a call of another form, given by position and by keyword.
    for_call: Callable[[Sequence[Any], Mapping[str, Any]], "Network"] | None = field(default=None, repr=False)

    @property
    def outputs(self) -> list[Port]:
        """A traced model knows its sizes, which hold only while no input is open."""
        model = self.models[0]
        if model.inputs == self.inputs:
            return model.outputs
        return [port._replace(shape=port.shape and (None,) * len(port.shape)) for port in model.outputs]

    def checked_sizes(self, shapes: Sequence[Shape]) -> dict[str, int]:
        """The value of each named size."""
        if reason := why_shapes_unsupported(self.inputs, shapes):
            raise InvalidProblem(reason)
        sizes = named_sizes(self.inputs, shapes)
        for each in self.ranges:
            if not is_open(size := sizes[each.name]) and size not in each.values:
                port, shape = next(p for p in zip(self.inputs, shapes, strict=True) if each.name in (p[0].shape or ()))
                raise InvalidProblem(
                    f"input {port.name!r} has shape {shape}, where {each.name} is {size}, but the engine takes {each}"
                )
        return sizes

    def opened(self, shapes: Sequence[Shape], ranges: Sequence[Range]) -> list[Shape]:
        return opened_shapes(self.inputs, shapes, ranges)

    def model_for(self, shapes: Sequence[Shape]) -> Model:
        self.checked_sizes(shapes)
        for model in self.models:
            if not why_shapes_unsupported(model.inputs, shapes):
                return model
        if self.trace is None:
            known = "; ".join(", ".join(map(str, model.inputs)) for model in self.models)
            raise InvalidProblem(
                f"the inputs have shapes {list(shapes)}, but this engine was saved after it was traced for {known}. "
                "Call it with each shape before saving it, or compile it from ONNX"
            )
        self.models.append(with_weights(self.trace(self.opened(shapes, self.ranges)), self.new_weights))
        return self.models[-1]

    def with_weights(self, weights: Weights) -> "Network":
        models = [with_weights(model, weights) for model in self.models]
        known = models[0].named_weights()
        given = {known[name].constant for name in weights} - {""}  # so that one name of a tied weight outdates another
        earlier = {name: data for name, data in self.new_weights.items() if known[name].constant not in given}
        return replace(self, models=models, new_weights={**earlier, **weights} if self.trace else {})

    def keep_models_for(self, wanted: Sequence[Sequence[Shape]]) -> None:
        """Let go of the other shapes' traces, which can be made again."""
        if self.trace:
            self.models[1:] = [
                m for m in self.models[1:] if any(not why_shapes_unsupported(m.inputs, shapes) for shapes in wanted)
            ]


def nested(structure: Any, outputs: list[Any]) -> Any:
    """A structure is an output's index, or a pair: "tuple", "list" or "dict" and its members, or "value" and that."""
    if isinstance(structure, int):
        return outputs[structure]
    kind, content = structure
    if kind == "dict":
        return {key: nested(member, outputs) for key, member in content}
    return content if kind == "value" else {"tuple": tuple, "list": list}[kind](nested(m, outputs) for m in content)
