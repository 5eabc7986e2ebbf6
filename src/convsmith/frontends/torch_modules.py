"""A PyTorch module as a model, by way of `torch.export`."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from convsmith.errors import InvalidProblem, ModelError, Unsupported
from convsmith.frontends.functions import parameter_names, structure_of
from convsmith.frontends.torch_graphs import attempt, is_check, is_translated, label_of, record_output
from convsmith.frontends.torch_operators import Scope
from convsmith.graph.model import Model, Port, refuse_missing
from convsmith.graph.views import Shape
from convsmith.ops.recording import Snapshots, Traced
from convsmith.spec.dtype import DType
from convsmith.spec.tensor import TensorSpec


def _weights(module: torch.nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]


def module_ports(module: torch.nn.Module, examples: Sequence[TensorSpec], io_dtype: DType | None) -> list[Port]:
    """An example may have the engine's `io_dtype` in place of the module's own type."""
    if isinstance(module, torch.jit.ScriptModule):
        raise Unsupported("the module is TorchScript; compile the module that it was made from, or export it to ONNX")
    for path, each in module.named_modules():
        if each.training:
            where = f"its part {path!r} is" if path else "the module is"
            raise InvalidProblem(f"{where} in training mode, and an engine only infers; call model.eval() first")
    if not examples:
        raise InvalidProblem("a module needs an example for each input, as in cs.compile(module, x)")
    own = next((DType.__members__.get(str(w.dtype)[6:]) for w in _weights(module) if w.is_floating_point()), None)
    dtypes = [own if own and each.dtype is io_dtype else each.dtype for each in examples]
    names = parameter_names(module.forward, len(examples))
    return [Port(name, each.shape, dtype.name) for name, each, dtype in zip(names, examples, dtypes, strict=True)]


class ModuleTracer:
    """A weight keeps the value that it had at the first trace."""

    def __init__(self, module: torch.nn.Module, ports: Sequence[Port]) -> None:
        self._module, self._ports = getattr(module, "_orig_mod", module), ports
        self._device = next((weight.device for weight in _weights(module)), torch.device("cpu"))
        self.gpu = self._device.index if self._device.type == "cuda" else None
        self._snapshots: Snapshots = {}
        self._weights: dict[str, torch.Tensor] = {}
        self._leaves: list[Any] = []
        self._tree: Any = None

    def nest(self, outputs: list[Any]) -> Any:
        """As the module does, in its own classes."""
        arrays = iter(outputs)
        return pytree.tree_unflatten([next(arrays) if leaf is Traced else leaf for leaf in self._leaves], self._tree)

    def _exported(self, shapes: Sequence[Shape]) -> Any:
        examples = tuple(
            torch.empty(shape, dtype=getattr(torch, port.dtype), device=self._device)
            for port, shape in zip(self._ports, shapes, strict=True)
        )
        try:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                table = torch.export.default_decompositions()
                for target in [target for target in table if is_translated(target)]:
                    del table[target]
                return torch.export.export(self._module, examples, strict=False).run_decompositions(table)
        except Exception as error:  # the module's own code runs, and may raise anything
            reason = (str(error).strip().splitlines() or [""])[0]
            raise ModelError(
                f"PyTorch cannot export the module for {', '.join(f'{tuple(e.shape)} {e.dtype}' for e in examples)} "
                f"({type(error).__name__}: {reason}). Check the examples; if the module branches on its data, "
                'use torch.compile(backend="convsmith")'
            ) from error

    def __call__(self, shapes: Sequence[Shape]) -> Model:
        module_ports(self._module, [TensorSpec.dense(shape, DType.float32) for shape in shapes], None)
        program, scope = self._exported(shapes), Scope(self._snapshots)
        signature, weights = program.graph_signature, {**program.state_dict, **program.constants}
        if changed := [spec.target for spec in signature.output_specs if spec.kind.name != "USER_OUTPUT"]:
            raise Unsupported(f"the module changes {changed[0]!r} in place, and an engine writes only its outputs")
        inputs = (
            scope.recorder.input(p.name, shape, DType[p.dtype]) for p, shape in zip(self._ports, shapes, strict=True)
        )
        given = {spec.arg.name: scope.traced(next(inputs)) for spec in signature.input_specs if spec.target is None}
        targets = {spec.arg.name: spec.target for spec in signature.input_specs}
        values: dict[torch.fx.Node, Any] = {}
        lacking = []
        for node in program.graph.nodes:
            if node.name in given:
                values[node] = given[node.name]
            elif node.op == "placeholder" and node.users:
                weight, target = weights[targets[node.name]], targets[node.name]
                # A tensor that the module's code makes may depend on the shapes.
                values[node] = scope.value(
                    self._weights.setdefault(target, weight) if target in program.state_dict else weight
                )
            elif node.op == "get_attr":
                values[node] = None
            elif node.op == "call_function" and not is_check(node) and (what := attempt(scope, node, values)):
                lacking.append((what, label_of(node)))
        refuse_missing(lacking)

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
        return scope.recorder.model
