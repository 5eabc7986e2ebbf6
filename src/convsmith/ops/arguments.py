"""Checks a convolution's arguments against each other, and states them as a problem."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from convsmith.errors import InvalidProblem, Unsupported
from convsmith.ops.geometry import INTEGER_LIMIT, resolve_axes, whole_number
from convsmith.ops.layout import Layout
from convsmith.runtime.arrays.library import ArrayInfo
from convsmith.runtime.overlap import overlaps_itself
from convsmith.spec.dtype import FLOATS, DType, as_dtype
from convsmith.spec.epilogue import Epilogue
from convsmith.spec.problem import ConvProblem
from convsmith.spec.tensor import TensorSpec

_PRECISIONS = {"full": FLOATS, "tf32": (DType.float32,), "tf32x3": (DType.float32,), "half": (DType.float16,)}


class Settings(NamedTuple):
    """A call's arguments other than its arrays and epilogue, as given, with tuples for lists."""

    dims: int
    stride: Any
    padding: Any
    dilation: Any
    groups: Any
    padding_mode: Any
    layout: Any
    flip: Any
    precision: Any
    out_dtype: Any


@dataclass(frozen=True)
class Statement:
    problem: ConvProblem
    result: TensorSpec  # in the caller's axes
    notes: tuple[str, ...]


def state(settings: Settings, arrays: dict[str, ArrayInfo], program: Epilogue) -> Statement:
    """`arrays` holds "input" and "weight", perhaps "out" and "bias", and then the epilogue's, under any other names."""
    specs = {name: info.spec for name, info in arrays.items()}
    filter_layout = Layout.named(settings.layout, settings.dims)
    layout = _input_layout(specs["input"], specs["weight"], filter_layout)
    x, weight = layout.to_problem(specs["input"]), filter_layout.to_problem(specs["weight"])
    groups = _checked_groups(settings.groups, x, weight, specs)
    _check_types(specs, settings.precision)
    if settings.flip not in (False, True):
        raise InvalidProblem(f"flip is {settings.flip!r}; it must be True or False")
    sizes, taps = x.shape[-settings.dims :], weight.shape[-settings.dims :]
    height, width = resolve_axes(
        sizes, taps, settings.stride, settings.padding, settings.dilation, settings.padding_mode
    )

    shape = (x.shape[0], weight.shape[0], height.outputs, width.outputs)
    dtype = x.dtype if settings.out_dtype is None else as_dtype(settings.out_dtype, "out_dtype")
    result = layout.to_caller(TensorSpec.dense(shape, dtype, layout.result_order(x, weight)))
    if "out" in arrays:
        result = checked_out(arrays["out"], result, settings.out_dtype)

    operands = [_bias(specs["bias"], shape)] if "bias" in specs else []
    for name, spec in specs.items():
        if name not in ("input", "weight", "out", "bias"):
            operands.append(layout.to_problem(_broadcast(name, spec, result.shape)))
    problem = ConvProblem(
        x.canonical(),
        weight.canonical(),
        layout.to_problem(result).canonical(),
        height,
        width,
        groups,
        settings.padding_mode,
        bool(settings.flip),
        program.after_bias() if "bias" in specs else program,
        tuple(operand.canonical() for operand in operands),
    )
    if max(problem.terms, shape[1]) >= INTEGER_LIMIT:
        raise Unsupported(
            f"weight has shape {specs['weight'].shape}; the filters, and each one's size, must be below 2^30"
        )
    unused = f"precision={settings.precision!r} permits less, but the sums are computed in full"
    return Statement(problem, result, () if settings.precision == "full" else (unused,))


def _input_layout(input: TensorSpec, weight: TensorSpec, layout: Layout) -> Layout:
    rank = len(layout.axes)
    if len(input.shape) not in (rank, rank - 1):
        needed = f"{layout.letters('NCHW')}, or {layout.unbatched().letters('NCHW')} for one image"
        raise InvalidProblem(f"input has shape {input.shape}; it must be {needed}")
    if len(weight.shape) != rank:
        raise InvalidProblem(f"weight has shape {weight.shape}; it must be {layout.letters('KCRS')}")
    return layout if len(input.shape) == rank else layout.unbatched()


def _checked_groups(given: Any, x: TensorSpec, weight: TensorSpec, specs: dict[str, TensorSpec]) -> int:
    if 0 in x.shape[1:]:
        raise InvalidProblem(f"input has shape {specs['input'].shape}; only the batch may be empty")
    if 0 in weight.shape:
        raise InvalidProblem(f"weight has shape {specs['weight'].shape}; it may not be empty")
    groups = whole_number(given, 1)
    if groups is None or x.shape[1] % groups or weight.shape[0] % groups:
        raise InvalidProblem(
            f"groups is {given!r}; it must be a positive integer that divides both the input's {x.shape[1]} channels "
            f"and the weight's {weight.shape[0]} filters"
        )
    if x.shape[1] != weight.shape[1] * groups:
        raise InvalidProblem(
            f"input of shape {specs['input'].shape} has {x.shape[1]} channels, but weight of shape "
            f"{specs['weight'].shape} with groups={groups} needs {weight.shape[1] * groups}; check groups and layout"
        )
    return groups


def _check_types(specs: dict[str, TensorSpec], precision: Any) -> None:
    dtype = specs["input"].dtype
    for name in ("weight", "bias"):
        if name in specs and specs[name].dtype is not dtype:
            raise InvalidProblem(f"{name} has type {specs[name].dtype}, but input has {dtype}; convert one of them")
    if dtype not in _PRECISIONS.get(precision, ()):
        fitting = ", ".join(repr(name) for name, types in _PRECISIONS.items() if dtype in types)
        raise InvalidProblem(f"precision is {precision!r}; for {dtype} it must be one of {fitting}")


def checked_out(out: ArrayInfo, new: TensorSpec, out_dtype: Any, name: str = "out") -> TensorSpec:
    if out.spec.shape != new.shape:
        raise InvalidProblem(f"{name} has shape {out.spec.shape}, but the result has {new.shape}")
    if out_dtype is not None and out.spec.dtype is not new.dtype:
        raise InvalidProblem(f"out has type {out.spec.dtype}, but out_dtype is {new.dtype}; leave out_dtype out")
    if not out.writable:
        raise InvalidProblem(f"{name} ({out.spec}) is read-only; pass a writable array, or leave it out for a new one")
    if overlaps_itself(out.spec):
        raise InvalidProblem(f"{name} ({out.spec}) overlaps itself; each element needs memory of its own")
    return out.spec


def _bias(bias: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
    if bias.shape != (shape[1],):
        raise InvalidProblem(f"bias has shape {bias.shape}; it must be ({shape[1]},), one value for each filter")
    return replace(bias, shape=shape, strides=(0, bias.strides[0], 0, 0))


def _broadcast(name: str, spec: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
    missing = len(shape) - len(spec.shape)
    if missing < 0 or any(size not in (1, wanted) for size, wanted in zip(spec.shape, shape[missing:], strict=True)):
        raise InvalidProblem(f"{name} has shape {spec.shape}, which does not broadcast to the result's {shape}")
    return replace(spec, shape=shape, strides=(0,) * missing + spec.canonical().strides)
