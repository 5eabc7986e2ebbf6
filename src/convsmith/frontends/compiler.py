"""`compile`: picks the front end, and builds the engine for the inputs that are known."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from convsmith.engine.calibration import calibrated
from convsmith.engine.dims import Dim, range_of, unfit_for_ranges
from convsmith.engine.dispatch import in_order, info_of
from convsmith.engine.engine import Engine
from convsmith.engine.network import Network, Types, opened_shapes
from convsmith.engine.program_cache import ProgramCache
from convsmith.engine.serialize.load import engine_route
from convsmith.engine.serialize.read import is_engine
from convsmith.errors import InvalidProblem, ModelError, Unsupported
from convsmith.execute.route import Residence
from convsmith.frontends.functions import FunctionTracer, parameter_names
from convsmith.frontends.onnx_models import read_onnx
from convsmith.graph.model import Model, Port
from convsmith.graph.views import Shape
from convsmith.ops.geometry import whole_number
from convsmith.runtime.arrays import library_of
from convsmith.runtime.arrays.symbol import Symbol
from convsmith.settings import current_options, current_stream
from convsmith.spec.dtype import FLOATS, DType, checked_precision
from convsmith.spec.sizes import Undecided
from convsmith.spec.tensor import TensorSpec
from convsmith.spec.terms import Range

Sizes = tuple[int | str | None, ...]


def compile(
    model: Any,
    *examples: Any,
    shapes: Mapping[str, Sequence[int | str | Dim | None]] | None = None,
    dtype: Any = None,
    precision: str = "full",
    io_dtype: Any = None,
    keep_float32: Sequence[str] = (),
    calibration: Any = None,
) -> Engine:
    """Turn a network into an engine, on the device that the options in force choose.

    Args:
        model: an ONNX model (its path, its bytes or a ModelProto), a PyTorch module in eval mode, or a function of
            convsmith's operators. Its weights are copied.
        examples: an array or a `cs.symbol` for each input. An ONNX model needs none.
        shapes: sizes by input name. For ONNX, the values of open sizes to build for first. For a module or a function,
            None or a name opens a size. An open size is built for at the first sight of each value. A `Dim`
            opens a size of any model, and the engine is built for its whole range at once.
        dtype: the type to compute in; None keeps the model's. "int8" and "float8_e4m3fn" quantise the convolutions
            and matrix products, and leave the rest in the model's types.
        precision: the math mode, as for `conv2d`. It affects only the layers of the type that it is for.
        io_dtype: the type of the engine's float inputs and outputs; None keeps the model's.
        keep_float32: the nodes, or modules, that a lower `dtype` leaves alone.
        calibration: for an 8-bit `dtype`: batches of sample inputs, each an array, or a sequence or mapping of them.

    Raises:
        ModelError: the model is damaged, or uses operators that convsmith lacks; the message lists them all.
        InvalidProblem: the arguments do not fit the model.
    """
    types = Types.checked(dtype, io_dtype, precision, keep_float32)
    given, ranges = _checked_shapes(shapes)
    examples = tuple(each.detach() if hasattr(each, "detach") else each for each in examples)
    infos = [info_of(each, f"example {number}") for number, each in enumerate(examples, 1)]
    specs, torch = [info.spec for info in infos], sys.modules.get("torch")
    gpu = next((info.gpu for info in infos if info.gpu is not None), None)
    wants_gpu = all(library_of(each, "an example").host_arrays_use_gpu for each in examples)

    if torch and isinstance(model, torch.nn.Module):
        from convsmith.frontends.torch_modules import ModuleTracer, module_ports

        ports = _opened(module_ports(model, specs, types.io_dtype), given)
        tracer = ModuleTracer(model, ports, gpu)
        network = Network(ports, [_first_trace(tracer, ports, specs, ranges)], tracer, tracer.nest, ranges=ranges)
        if all(isinstance(each, Symbol) for each in examples):
            gpu = tracer.gpu
    elif callable(model):
        names = parameter_names(model, len(specs))
        ports = _opened([Port(name, s.shape, s.dtype.name) for name, s in zip(names, specs, strict=True)], given)
        trace = FunctionTracer(model, ports)
        network = Network(ports, [_first_trace(trace, ports, specs, ranges)], trace, ranges=ranges)
    else:
        network = _onnx_network(read_onnx(_onnx_source(model)), given, ranges)
    types.kept(network.models[0])

    options, _ = current_options()
    symbolic = not examples or any(isinstance(each, Symbol) for each in examples)
    way = engine_route(options, Residence(gpu, wants_gpu, symbolic))
    _warn_of_an_idle_precision(types, network)
    engine = Engine(ProgramCache(network, calibrated(network, types, way, calibration), way, options), current_stream())
    if (inputs := _first_inputs(engine, network, examples, given)) is not None:
        engine.prepare(*inputs)
    return engine


def _first_trace(
    trace: Callable[[Sequence[Shape]], Model],
    ports: Sequence[Port],
    examples: Sequence[TensorSpec],
    ranges: Sequence[Range],
) -> Model:
    shapes = [spec.shape for spec in examples]
    if ranges:
        Network(list(ports), [], ranges=tuple(ranges)).checked_sizes(shapes)
    try:
        return trace(opened_shapes(ports, shapes, ranges) if ranges else shapes)
    except Undecided as error:
        raise unfit_for_ranges(error) from error


def _onnx_network(model: Model, shapes: Mapping[str, Sizes], ranges: tuple[Range, ...]) -> Network:
    """A range's name takes the place of the model's own for that axis."""
    names, ports = {each.name for each in ranges}, []
    if ranges and (shaping := sorted(model.shaping_inputs())):
        raise Unsupported(f"the values of input {shaping[0]!r} decide a shape, so the model cannot be built for ranges")
    for port, wanted in zip(model.inputs, _opened(model.inputs, shapes), strict=True):
        if not names.isdisjoint(shape := wanted.shape or ()):
            own = (None,) * len(shape) if port.shape is None else port.shape
            if len(own) != len(shape) or any(
                b in names and isinstance(a, int) for a, b in zip(own, shape, strict=True)
            ):
                raise InvalidProblem(f"shapes has {wanted}, but the model takes {port}; export it with those axes open")
            port = port._replace(shape=tuple(b if b in names else a for a, b in zip(own, shape, strict=True)))
        ports.append(port)
    return Network(ports, [model], ranges=ranges)


def unbuilt(model: Model, types: Types, calibration: Any = None, shapes: Any = None) -> Engine:
    """An engine that is not yet built for any inputs."""
    options = current_options()[0]
    network, way = _onnx_network(model, *_checked_shapes(shapes)), engine_route(options, Residence(None, True, True))
    types.kept(model)
    _warn_of_an_idle_precision(types, network)
    return Engine(ProgramCache(network, calibrated(network, types, way, calibration), way, options))


def _warn_of_an_idle_precision(types: Types, network: Network) -> None:
    own = {DType[each.dtype.name] for each in network.models[0].constants.values() if each.ndim > 1}
    own |= {DType[port.dtype] for port in network.inputs}
    used = {types.dtype} if types.dtype in FLOATS else own
    used |= {DType.float32} if types.keep_float32 else set()
    try:
        checked_precision(types.precision, [dtype for dtype in DType if dtype in used])
    except InvalidProblem as error:
        warnings.warn(f"{error}. It has no effect.", stacklevel=3)


def _onnx_source(model: Any) -> Any:
    if isinstance(model, str | PathLike):
        if (path := Path(model)).is_file() and is_engine(path):
            raise ModelError(
                f"{path} is a zip file, and so no ONNX model. Open an engine with cs.load; "
                "for a PyTorch checkpoint, load it into its module and compile that"
            )
        return path
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if type(model).__name__ != "ModelProto":
        raise InvalidProblem(
            f"model is a {type(model).__name__}; it must be an ONNX model, a PyTorch module or a function"
        )
    return model


def _checked_shapes(shapes: Any) -> tuple[dict[str, Sizes], tuple[Range, ...]]:
    """A Dim becomes its name, and one of the ranges."""
    dims: dict[str, Dim] = {}

    def size(entry: Any) -> int | str | None:
        if isinstance(entry, Dim):
            if dims.setdefault(entry.name, entry) != entry:
                raise InvalidProblem(f"shapes has two ranges of one name: {dims[entry.name]} and {entry}")
            return entry.name
        if entry is None or isinstance(entry, str):
            return entry
        if (number := whole_number(entry, -1)) is None:
            raise TypeError
        return None if number < 0 else number

    try:
        if any(isinstance(each, str) for each in (shapes or {}).values()):
            raise TypeError
        sizes = {name: tuple(map(size, each)) for name, each in (shapes or {}).items()}
        return sizes, tuple(map(range_of, dims.values()))
    except (AttributeError, TypeError):
        raise InvalidProblem(
            f"shapes is {shapes!r}; it must map input names to sizes, as {{'x': (1, 3, 224, 224)}}"
        ) from None


def _opened(ports: list[Port], shapes: Mapping[str, Sizes]) -> list[Port]:
    pairs = zip(ports, in_order(ports, (), shapes, "input"), strict=True)
    return [port if shape is None else port._replace(shape=shape) for port, shape in pairs]


def _first_inputs(engine: Engine, network: Network, examples: Sequence[Any], shapes: Mapping[str, Sizes]) -> Any:
    """Arrays or symbols in the engine's types; None while a size or a needed value is unknown."""
    inputs, shaping = [], network.models[0].shaping_inputs()
    ports = _opened(engine.inputs, shapes)
    usual: dict[object, int] = {each.name: each.typical for each in network.ranges}
    for port, model_port, example in zip(ports, network.inputs, in_order(ports, examples, {}, "input"), strict=True):
        if example is None:
            shape: Any = port.shape and [usual.get(size, size) for size in port.shape]
            known = shape is not None and all(isinstance(size, int) for size in shape)
            example = Symbol(TensorSpec.dense(shape, DType[port.dtype])) if known else None
        elif (info := info_of(example, "an example")).spec.dtype.name == model_port.dtype != port.dtype:
            # It has the model's type, where the engine has io_dtype. What is on the host is copied row-major.
            copied = info.gpu is None and engine.device.startswith("cuda") and not isinstance(example, Symbol)
            spec = TensorSpec.dense(info.spec.shape, DType[port.dtype])
            example = Symbol(spec if copied else TensorSpec(spec.shape, info.spec.strides, spec.dtype))
        if example is None or (port.name in shaping and isinstance(example, Symbol)):
            return None
        inputs.append(example)
    return inputs
