"""A PyTorch module as a model, by way of `torch.export`."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from convsmith.engine.arguments import Example
from convsmith.engine.dispatch import on_the_host
from convsmith.errors import InvalidProblem, ModelError, Unsupported
from convsmith.frontends.functions import structure_of
from convsmith.frontends.torch_graphs import WRAPPED, attempt, is_check, is_translated, label_of, record_output
from convsmith.frontends.torch_operators import Scope
from convsmith.frontends.torch_sizes import example_of, symbols_of
from convsmith.frontends.torch_state import ModuleState, as_it_was, remembers_calls, watching
from convsmith.graph.model import Model, Port, Weight, refuse_missing
from convsmith.graph.views import Shape
from convsmith.ops.snapshots import Snapshots
from convsmith.ops.trace_network import Traced
from convsmith.runtime.torch_private import is_exported, pytree, sizes_may_be_one, uncompiled
from convsmith.runtime.torch_repairs import repaired_shapes
from convsmith.spec.dtype import DType, dtype_name
from convsmith.spec.sizes import is_open


def _own_name(target: str) -> str:
    return target.removeprefix(f"{WRAPPED}.")


def _weights(module: torch.nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]


def _aliases(module: torch.nn.Module) -> dict[str, tuple[str, Shape]]:
    """For each name of a parameter or buffer, the first name of the same tensor, and its shape."""
    named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    first = {id(tensor): name for name, tensor in reversed(named)}
    return {name: (first[id(tensor)], tuple(tensor.shape)) for name, tensor in named}


def _named_weights(
    scope: Scope, aliases: Mapping[str, tuple[str, Shape]], used: Mapping[str, str]
) -> dict[str, Weight]:
    """`used` has the value in the model of each weight that the trace read."""
    model, reasons = scope.recorder.model, dict[str, str]()
    for operator, read in scope.evaluated.items():
        reasons |= dict.fromkeys(model.sources(read), f"PyTorch applied {operator} to it when the module was traced")
    constants = {name: value for name, value in used.items() if value in model.constants}
    for name in used.keys() - constants.keys():
        (constants[name],) = model.sources([used[name]]) & model.constants.keys()
        reasons[constants[name]] = "it was a broadcast, of which only the distinct elements are stored"
    return {
        name: Weight(shape, constant := constants.get(first, ""), reasons.get(constant, ""))
        for name, (first, shape) in aliases.items()
    }


def _refuse_training(module: torch.nn.Module) -> None:
    """An exported program has no mode: its operators have theirs."""
    for path, each in () if is_exported(module) else module.named_modules():
        if each.training:
            where = f"its part {path!r} is" if path else "the module is"
            raise InvalidProblem(f"{where} in training mode, and an engine only infers; call model.eval() first")


def decompositions() -> Any:
    """PyTorch's own, for every operator that has no translation."""
    table = torch.export.default_decompositions()
    lstm = torch.ops.aten.lstm.input
    unrolled = table[lstm]
    for target in [target for target in table if is_translated(target)]:
        del table[target]

    def if_projected(x: Any, state: Sequence[Any], *rest: Any) -> Any:
        """Ours has no projection, which shows in the sizes of the two states."""
        return NotImplemented if state[0].shape == state[1].shape else unrolled(x, state, *rest)

    table[lstm] = if_projected
    return table


class Source:
    """A module, or a method of one. Every trace sees the same attributes and weights as the first did."""

    def __init__(self, model: Any, example_gpu: int | None) -> None:
        is_method = not isinstance(model, torch.nn.Module)
        self.module = uncompiled(model.__self__ if is_method else model)
        if isinstance(self.module, torch.jit.ScriptModule):
            raise Unsupported(
                "the module is TorchScript; compile the module that it was made from, or export it to ONNX"
            )
        _refuse_training(self.module)
        self.called: Callable[..., Any] = model if is_method else self.module
        self.function: Callable[..., Any] = model if is_method else self.module.forward
        self.state = ModuleState(self.module)
        # With no weights, only a trace can show where the tensors lie that the module holds or closes over.
        self.devices = [weight.device for weight in _weights(self.module)[:1]] or [
            torch.device("cpu"),
            *{tensor.device for tensor in self.state.tensors if tensor.is_cuda},
            *([] if example_gpu is None else [torch.device("cuda", example_gpu)]),
        ]
        self.snapshots = Snapshots()
        self.weights: dict[str, Any] = {}

    @property
    def gpu(self) -> int | None:
        return self.devices[0].index if self.devices[0].type == "cuda" else None

    @property
    def dtype(self) -> DType | None:
        floats = (weight for weight in _weights(self.module) if weight.is_floating_point())
        return next((DType.__members__.get(dtype_name(weight.dtype)) for weight in floats), None)


class _Flat(torch.nn.Module):
    """Takes the engine's inputs, and makes the example's call with them."""

    def __init__(self, source: Source, example: Example, ports: Sequence[Port]) -> None:
        super().__init__()
        setattr(self, WRAPPED, source.module)
        self._names, self._call = [port.name for port in ports], partial(example.call, source.called)

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self._call(dict(zip(self._names, tensors, strict=True)))


class ModuleTracer:
    """For the calls of one form."""

    def __init__(self, source: Source, example: Example, ports: Sequence[Port]) -> None:
        self._source, self._ports, self._flat = source, ports, _Flat(source, example, ports)
        self._module, self._state, self._devices = source.module, source.state, source.devices
        self._leaves: list[Any] = []
        self._tree: Any = None

    def nest(self, outputs: list[Any]) -> Any:
        """As the module does, in its own classes."""
        arrays = iter(outputs)
        return pytree.tree_unflatten([next(arrays) if leaf is Traced else leaf for leaf in self._leaves], self._tree)

    def _examples(self, shapes: Sequence[Shape], make: Callable[..., torch.Tensor]) -> tuple[torch.Tensor, ...]:
        pairs = zip(self._ports, shapes, strict=True)
        return tuple(
            make(tuple(map(example_of, shape)), dtype=getattr(torch, port.dtype), device=self._devices[0])
            for port, shape in pairs
        )

    def _exported(self, shapes: Sequence[Shape]) -> Any:
        examples = self._examples(shapes, torch.empty)
        dynamic: Any = None
        if any(is_open(size) for shape in shapes for size in shape):
            dynamic = torch.export.ShapesCollection()
            for example, shape in zip(examples, shapes, strict=True):
                dynamic[example] = {axis: torch.export.Dim.AUTO for axis, size in enumerate(shape) if is_open(size)}
        try:
            with as_it_was(self._module, self._state), torch.no_grad(), warnings.catch_warnings(action="ignore"):
                symbolic = nullcontext if dynamic is None else sizes_may_be_one
                with repaired_shapes(dynamic is not None), symbolic():
                    with watching(self._module, self._flat) as changed:
                        program = torch.export.export(self._flat, examples, dynamic_shapes=dynamic, strict=False)
                    program = program.run_decompositions(decompositions())
                self._state.restore()
                self._refuse_state(program, changed, shapes)
                return program
        except Unsupported:
            raise
        except Exception as error:  # the module's own code runs, and may raise anything
            if len(self._devices) > 1:
                del self._devices[0]
                return self._exported(shapes)
            reason = (str(error).strip().splitlines() or [""])[0]
            raise ModelError(
                f"PyTorch cannot export the module for {', '.join(f'{tuple(e.shape)} {e.dtype}' for e in examples)} "
                f"({type(error).__name__}: {reason}). Check the examples; if the module branches on its data, "
                'use torch.compile(backend="convsmith")'
            ) from error

    def _own_name(self, spec: Any) -> str:
        """Of what an output of the program overwrites."""
        if spec.kind.name == "USER_INPUT_MUTATION":
            return self._ports[int(spec.target.rpartition("_")[2])].name
        return _own_name(spec.target)

    def _refuse_state(self, program: Any, changed: Sequence[str], shapes: Sequence[Shape]) -> None:
        """`changed` has the attributes that the module's call assigned."""
        outputs, generator = program.graph_signature.output_specs, torch.Generator().manual_seed(0)
        if written := [self._own_name(spec) for spec in outputs if spec.kind.name != "USER_OUTPUT"]:
            raise Unsupported(f"the module changes {written[0]!r} in place, and an engine writes only its outputs")

        def random(shape: Shape, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
            """Integers may be indices, and so are 0 or 1."""
            signs = torch.rand(shape, generator=generator) - 0.5
            return (signs if dtype.is_floating_point else signs > 0).to(device, dtype)

        if changed and remembers_calls(self._flat, lambda: self._examples(shapes, random)):
            raise Unsupported(
                f"the module changes {changed[0]!r}, and its results depend on its earlier calls; an engine writes "
                "only its outputs, so pass that state in as an input, and return its new value"
            )

    def __call__(self, shapes: Sequence[Shape]) -> Model:
        _refuse_training(self._module)
        program, scope = self._exported(shapes), Scope(self._source.snapshots)
        del self._devices[1:]
        scope.may_draw = True
        signature, weights = program.graph_signature, {**program.state_dict, **program.constants}
        inputs = (
            scope.recorder.input(p.name, shape, DType[p.dtype]) for p, shape in zip(self._ports, shapes, strict=True)
        )
        given = {spec.arg.name: scope.traced(next(inputs)) for spec in signature.input_specs if spec.target is None}
        traced = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in given]
        scope.symbols = symbols_of(traced, shapes)
        targets = {spec.arg.name: spec.target for spec in signature.input_specs}
        weight_names = {spec.arg.name for spec in signature.input_specs if spec.kind.name in ("PARAMETER", "BUFFER")}
        values: dict[torch.fx.Node, Any] = {}
        lacking, aliases, used = [], _aliases(self._module), dict[str, str]()
        for node in program.graph.nodes:
            if node.name in given:
                values[node] = given[node.name]
            elif node.op == "placeholder" and node.users:
                weight, target = weights[targets[node.name]], _own_name(targets[node.name])
                if node.name not in weight_names:  # a plain tensor, which the module's code may make from the shapes
                    values[node] = scope.value(weight)
                    continue
                target = aliases[target][0] if target in aliases else target
                if target not in self._source.weights:
                    self._source.weights[target] = on_the_host(weight.detach(), f"the weight {target!r}")
                values[node] = scope.constant(self._source.weights[target])
                used[target] = values[node].name
            elif node.op == "get_attr":
                values[node] = None
            elif node.op == "call_function" and not is_check(node) and (what := attempt(scope, node, values)):
                causes = (each for each in node.all_input_nodes if each.op == "call_function" and values[each] is None)
                if not any(causes):  # which are listed already
                    lacking.append((what, label_of(node)))
        refuse_missing(lacking, 'torch.compile(backend="convsmith") leaves these to PyTorch, and takes the rest.')

        results = next(iter(program.graph.find_nodes(op="output"))).args[0]
        self._leaves = [Traced if isinstance(each, torch.fx.Node) else each for each in results]
        self._tree, leaves = program.call_spec.out_spec, dict[str, torch.fx.Node]()
        structure = structure_of(
            pytree.tree_unflatten(results, self._tree), lambda each: isinstance(each, torch.fx.Node), leaves
        )
        for name, node in leaves.items():
            record_output(scope, values[node], name, node.meta["val"])
        scope.recorder.model.structure = None if structure == 0 else structure
        scope.recorder.model.check()
        scope.recorder.model.weights = _named_weights(scope, aliases, used)
        return scope.recorder.model


def unpacked(
    program: Any,
) -> tuple[torch.nn.Module, tuple[Any, ...], dict[str, Any], dict[int, Any]]:
    """An exported program's module and examples; and by the id of each example, its shape with dynamic sizes open."""
    given, named = program.example_inputs or ((), {})
    inputs = {spec.arg.name for spec in program.graph_signature.input_specs if spec.target is None}
    traced = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder") if node.name in inputs]
    shapes = {
        id(example): tuple(size if isinstance(size, int) else None for size in value.shape)
        for example, value in zip(pytree.tree_leaves((given, named)), traced, strict=False)
        if isinstance(value, torch.Tensor)
    }
    return program.module(), given, named, shapes
