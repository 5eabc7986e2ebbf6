"""`compile`: picks the front end, and builds the engine for the inputs that are known."""

import sys
import warnings
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from convsmith.engine.calibration import calibrated
from convsmith.engine.dims import Dim, range_of
from convsmith.engine.dispatch import in_order, info_of
from convsmith.engine.engine import Engine
from convsmith.engine.network import Network, Types
from convsmith.engine.program_cache import ProgramCache
from convsmith.engine.serialize.load import engine_route
from convsmith.engine.serialize.read import is_engine
from convsmith.errors import InvalidProblem, ModelError, Unsupported
from convsmith.execute.route import Residence
from convsmith.frontends.onnx_models import read_onnx
from convsmith.frontends.traced_models import Sizes, detached, opened_ports, traced
from convsmith.graph.model import Model
from convsmith.graph.segments import segments_of
from convsmith.ops.geometry import whole_number
from convsmith.runtime.arrays import library_of
from convsmith.runtime.arrays.symbol import Symbol
from convsmith.runtime.garbage import few_full_collections
from convsmith.settings import current_options, current_stream
from convsmith.spec.dtype import FLOATS, DType, checked_precision
from convsmith.spec.tensor import TensorSpec
from convsmith.spec.terms import Range


@few_full_collections()
def compile(
    model: Any,
    *examples: Any,
    shapes: Mapping[str, Sequence[int | str | Dim | None]] | None = None,
    dtype: Any = None,
    precision: str = "full",
    io_dtype: Any = None,
    keep_float32: Sequence[str] = (),
    calibration: Any = None,
    seed: int | None = None,
    kwargs: Mapping[str, Any] | None = None,
    outputs: Sequence[str] | None = None,
) -> Engine:
    """Turn a network into an engine, on the device that the options in force choose.

    Args:
        model: an ONNX model (its path, its bytes or a ModelProto), a PyTorch module in eval mode, a method of one,
            an ExportedProgram, or a function of convsmith's operators. Its weights are copied.
        examples: an array or a `cs.symbol` for each input. They may nest in lists, tuples and dicts, where a leaf
            that is no array is fixed. An ONNX model or an ExportedProgram needs none.
        shapes: sizes by input name. For ONNX, the values of open sizes to build for first. For a module or a function,
            None or a name opens a size. An open size is built for at the first sight of each value. A `Dim`
            opens a size of any model, and the engine is built for its whole range at once.
        dtype: the type to compute in; None keeps the model's. "int8" and "float8_e4m3fn" quantise the convolutions
            and matrix products, and leave the rest in the model's types.
        precision: the math mode, as for `conv2d`. It affects only the layers of the type that it is for.
        io_dtype: the type of the engine's float inputs and outputs; None keeps the model's.
        keep_float32: the nodes, or modules, that a lower `dtype` leaves alone.
        calibration: for an 8-bit `dtype`: batches of sample inputs, each an array, or a sequence or mapping of them.
        seed: for the model's random operators. With one, a new engine's calls always draw the same numbers.
        kwargs: further examples, by keyword.
        outputs: for an ONNX model, the names of the values at which to cut it. What they do not need is dropped.

    Raises:
        ModelError: the model is damaged, or uses operators that convsmith lacks; the message lists them all.
        InvalidProblem: the arguments do not fit the model.
    """
    types = Types.checked(dtype, io_dtype, precision, keep_float32, seed=seed)
    given, ranges = _checked_shapes(shapes)
    if not isinstance(named := {} if kwargs is None else kwargs, Mapping):
        raise InvalidProblem(f"kwargs is a {type(kwargs).__name__}; it must be a dict of keyword arguments")
    torch, dynamic = sys.modules.get("torch"), dict[int, Sizes]()
    if torch and isinstance(model, torch.export.ExportedProgram):
        from convsmith.frontends.torch_modules import unpacked

        model, own, own_named, dynamic = unpacked(model)
        examples, named = (examples, named) if examples or named else (own, own_named)

    if callable(model):
        if outputs is not None:
            raise InvalidProblem("outputs is for an ONNX model; have the module or function return what you want")
        network, arrays, gpu = traced(model, examples, named, given, dynamic, ranges, types.io_dtype)
    else:
        network = _onnx_network(read_onnx(_onnx_source(model), outputs), given, ranges)
        arrays, gpu = list(map(detached, in_order(network.inputs, examples, named, "input"))), None
    real = {port.name: each for port, each in zip(network.inputs, arrays, strict=True) if each is not None}
    places = (info_of(each, f"the example for {name!r}").gpu for name, each in real.items())
    gpu = next((place for place in places if place is not None), gpu)
    wants_gpu = all(library_of(each, "an example").host_arrays_use_gpu for each in real.values())
    types.kept(network.models[0])

    options, _ = current_options()
    symbolic = not real or any(isinstance(each, Symbol) for each in real.values())
    way = engine_route(options, Residence(gpu, wants_gpu, symbolic))
    _warn_of_an_idle_precision(types, network)
    engine = Engine(ProgramCache(network, calibrated(network, types, way, calibration), way, options), current_stream())
    if (inputs := _first_inputs(engine, network, arrays, given)) is not None:
        engine.prepare({port.name: each for port, each in zip(network.inputs, inputs, strict=True)})
    return engine


def _onnx_network(model: Model, shapes: Mapping[str, Sizes], ranges: tuple[Range, ...]) -> Network:
    """A range's name takes the place of the model's own for that axis."""
    names, ports = {each.name for each in ranges}, []
    if ranges and not segments_of(model) and (shaping := sorted(model.shaping_inputs())):
        raise Unsupported(f"the values of input {shaping[0]!r} decide a shape, so the model cannot be built for ranges")
    for port, wanted in zip(model.inputs, opened_ports(model.inputs, shapes), strict=True):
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


def _first_inputs(engine: Engine, network: Network, examples: Sequence[Any], shapes: Mapping[str, Sizes]) -> Any:
    """Arrays or symbols in the engine's types; None while a size or a needed value is unknown."""
    inputs, model = [], network.models[0]
    shaping = next((each.shaping_inputs(model) for each in segments_of(model)), None)
    shaping = model.shaping_inputs() if shaping is None else shaping
    ports = opened_ports(engine.inputs, shapes)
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
