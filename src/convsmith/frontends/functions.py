"""Traces a Python function of symbols into a model."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from convsmith.engine.arguments import Example
from convsmith.errors import InvalidProblem
from convsmith.graph.model import Model, Port
from convsmith.graph.views import Shape
from convsmith.ops.snapshots import Snapshots
from convsmith.ops.trace_network import Trace, Traced, current_trace
from convsmith.spec.dtype import DType
from convsmith.spec.sizes import Undecided


def structure_of(result: Any, is_leaf: Callable[[Any], bool], leaves: dict[str, Any], name: str = "") -> Any:
    """As `engine.network.nested` reads it. The leaves get names from the keys that lead to them."""
    if is_leaf(result):
        leaves[name if name and name not in leaves else f"output_{len(leaves)}"] = result
        return len(leaves) - 1
    if hasattr(result, "__dataclass_fields__") and not isinstance(result, Mapping):
        result = vars(result)
    if isinstance(result, Mapping):
        return ["dict", [[key, structure_of(member, is_leaf, leaves, str(key))] for key, member in result.items()]]
    if isinstance(result, list | tuple):
        return [
            "list" if isinstance(result, list) else "tuple",
            [structure_of(each, is_leaf, leaves) for each in result],
        ]
    if result is None or isinstance(result, int | float | str):
        return ["value", result]
    raise InvalidProblem(
        f"the model returns a {type(result).__name__}; it must return what it computes from its inputs"
    )


class FunctionTracer:
    """The arrays that the function closes over become constants."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._snapshots = Snapshots()

    def trace(self, example: Example, ports: Sequence[Port], shapes: Sequence[Shape]) -> Model:
        trace, leaves = Trace(self._snapshots), dict[str, Traced]()
        recorder = trace.recorder
        names = [recorder.input(p.name, shape, DType[p.dtype]) for p, shape in zip(ports, shapes, strict=True)]
        token = current_trace.set(trace)
        try:
            result = example.call(self.function, {name: trace.traced(name) for name in names})
        except Undecided as error:
            (_, _, own, *_) = traceback.extract_tb(error.__traceback__)
            raise Undecided(f"at {own.filename}:{own.lineno}, {error}") from error
        except (TypeError, AttributeError) as error:
            raise InvalidProblem(
                f"the function could not be traced ({error}); it may use arithmetic and convsmith's functions. "
                "For PyTorch's, compile an nn.Module"
            ) from error
        finally:
            current_trace.reset(token)
        structure = structure_of(result, lambda each: isinstance(each, Traced), leaves)
        for name, leaf in leaves.items():
            recorder.output(trace.value(leaf).name, name)
        flat = structure in (0, ["tuple", list(range(len(leaves)))], ["list", list(range(len(leaves)))])
        recorder.model.structure = None if flat else structure
        recorder.model.check()
        return recorder.model
