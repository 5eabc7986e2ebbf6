"""`scaled_dot_product_attention`, from its arguments to a launch, or to a node of the network that is being traced."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from convsmith.errors import InvalidProblem, Unsupported
from convsmith.execute.executable import prepare, program_for
from convsmith.execute.report import Report, Timing, report
from convsmith.execute.route import Residence, route
from convsmith.graph.views import Reshape, row_order
from convsmith.ops import call_cache
from convsmith.ops.trace_epilogue import is_compiled_by_torch
from convsmith.ops.trace_network import current_trace
from convsmith.runtime.arrays import library_of
from convsmith.runtime.arrays.library import Signature
from convsmith.settings import Options, current_options
from convsmith.spec.attention import RESULT, AttentionProblem, check_types, checked_shapes, default_scale, max_width
from convsmith.spec.dtype import ALL_TYPES
from convsmith.spec.tensor import TensorSpec

_NAMES = ("query", "key", "value", "attn_mask")


class Settings(NamedTuple):
    is_causal: bool
    scale: float | None
    enable_gqa: bool


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """softmax(query @ key^T * scale + attn_mask) @ value, as in PyTorch, for inference.

    The arrays end in tokens and a width. A boolean mask is True where a query may see a key, and a query that sees
    none gives zeros. The scores and their softmax are float32, or float64 for float64, and are never stored.
    """
    if is_compiled_by_torch(query):
        from convsmith.ops.autograd.attention import attend_compiled

        return attend_compiled(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    settings = checked_settings(dropout_p, is_causal, scale, enable_gqa)
    if (trace := current_trace.get()) is not None:
        return trace.call(
            "ScaledDotProductAttention", trace.label("attention"), query, key, value, attn_mask, **settings._asdict()
        )
    arrays = [query, key, value] if attn_mask is None else [query, key, value, attn_mask]
    library, (options, stream) = library_of(query, "query"), current_options()
    arrays = library.autocast(arrays, stream)
    if library.tracks(arrays):
        from convsmith.ops.autograd.attention import attend_tracked

        return attend_tracked(arrays, settings)
    return launch(options, stream, arrays, settings)


def checked_settings(dropout_p: Any, is_causal: Any, scale: Any, enable_gqa: Any) -> Settings:
    if not isinstance(dropout_p, numbers.Real) or dropout_p != 0:
        raise Unsupported(f"dropout_p is {dropout_p!r}; convsmith's attention is for inference, so it must be 0")
    if scale is not None and not (isinstance(scale, numbers.Real) and math.isfinite(scale)):
        raise InvalidProblem(f"scale is {scale!r}; it must be a finite number, or None for 1 / sqrt(width)")
    for name, flag in (("is_causal", is_causal), ("enable_gqa", enable_gqa)):
        if not isinstance(flag, numbers.Integral | np.bool_):
            raise InvalidProblem(f"{name} is a {type(flag).__name__}; it must be True or False")
    return Settings(bool(is_causal), None if scale is None else float(scale), bool(enable_gqa))


def result_order(query_strides: Sequence[int], rank: int) -> tuple[int, ...]:
    """The result lies as the queries do, so heads that were split off a projection can be merged again for free."""
    return row_order([0] * (rank - len(query_strides)) + list(query_strides))


def _examine(signatures: Sequence[Signature], settings: Settings) -> tuple[AttentionProblem, TensorSpec, Residence]:
    """The problem, the result as the caller sees it, and where the arrays are."""
    infos, residence = call_cache.locate(_NAMES[: len(signatures)], signatures, ALL_TYPES)
    query, key, value, *masks = given = [info.spec for info in infos.values()]
    check_types([each.dtype for each in given])
    shapes = checked_shapes([each.shape for each in given], settings.enable_gqa)
    if (width := query.shape[-1]) > max_width(query.dtype):
        raise Unsupported(
            f"the queries have a width of {width}; the limit in {query.dtype} is {max_width(query.dtype)}. "
            "A function given to cs.compile takes any width, but then stores the scores"
        )

    def stated(tensor: TensorSpec, shape: tuple[int, ...], matrix: tuple[int, ...]) -> TensorSpec:
        moved = Reshape(shape).move(tensor.shape, tensor.strides) if tensor.size else None  # it only splits an axis
        own = replace(tensor, shape=shape, strides=moved[1] if moved else (0,) * len(shape))
        return replace(own.canonical(), shape=(*shapes.leading, *matrix))

    result = TensorSpec.dense(shapes.result, query.dtype, result_order(query.strides, len(shapes.result)))
    matrices = (query.shape[-2:], key.shape[-2:], value.shape[-2:], (query.shape[-2], key.shape[-2]))
    query, key, value, *masks = map(stated, given, shapes.arguments, matrices)
    problem = AttentionProblem(
        stated(result, (*shapes.leading, *result.shape[-2:]), result.shape[-2:]),
        query,
        key,
        value,
        masks[0] if masks else None,
        default_scale(width) if settings.scale is None else settings.scale,
        settings.is_causal,
    )
    return problem, result, residence


def launch(options: Options, chosen_stream: int | None, arrays: Sequence[Any], settings: Settings) -> Any:
    library, held = library_of(arrays[0], "query"), list[Any]()
    stream = library.current_stream(arrays[0]) if chosen_stream is None else chosen_stream
    named = zip(arrays, _NAMES, strict=False)
    signatures, addresses = zip(*(library_of(a, name).describe(a, stream, held) for a, name in named), strict=True)
    if (ready := call_cache.find(key := (options, "attention", settings, *signatures))) is None:
        problem, result, residence = _examine(signatures, settings)
        way = call_cache.route_to_run(options, residence)
        executable = prepare(program_for(problem, way), problem.tensors, way, options, (), stream)
        ready = call_cache.keep(key, executable, library, result, residence, way, problem.tensors)
    return ready.launch(list(addresses), RESULT, None, (), stream, chosen_stream, held)


def report_attention(given: dict[str, Any], timing: Timing) -> Report:
    """`given` has all the arguments of a call, by name."""
    settings = checked_settings(given["dropout_p"], given["is_causal"], given["scale"], given["enable_gqa"])
    names = _NAMES[: 3 if given["attn_mask"] is None else 4]
    arrays = [given[name].detach() if getattr(given[name], "requires_grad", False) else given[name] for name in names]
    arrays, (options, _) = library_of(arrays[0], "query").autocast(arrays, None), current_options()
    signatures = [library_of(array, name).describe(array, 0, [])[0] for array, name in zip(arrays, names, strict=True)]
    problem, result, residence = _examine(signatures, settings)
    way = route(options, residence, runs=timing is not Timing.NOTHING)
    program = program_for(problem, way)
    return report(program, way, options, subject=str(problem), result=str(result), notes=(), scalars=(), timing=timing)
