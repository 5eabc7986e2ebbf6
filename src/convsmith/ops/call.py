"""Carries a convolution from its arguments to whatever takes it: a launch, a network, PyTorch or JAX."""

from functools import cache
from types import ModuleType
from typing import Any

from convsmith.errors import InvalidProblem
from convsmith.ops import call_cache
from convsmith.ops.directions import Settings
from convsmith.ops.launch import array_names, frozen, launch
from convsmith.ops.layers import record_convolution
from convsmith.ops.trace_epilogue import IDENTITY, as_function, is_compiled_by_torch, trace
from convsmith.ops.trace_network import current_trace
from convsmith.runtime.arrays import LIBRARIES, library_of
from convsmith.runtime.arrays.library import TracedByJax
from convsmith.settings import current_options


def convolve(settings: tuple[Any, ...], first: Any, second: Any, bias: Any, epilogue: Any, out: Any) -> Any:
    """`settings` has the fields of Settings, and its operator says what the two arrays are."""
    if is_compiled_by_torch(first):
        from convsmith.ops.autograd.compiled import convolve_compiled

        return convolve_compiled(convolve, settings, first, second, bias, epilogue, out)
    if (recording := current_trace.get()) is not None:
        if out is not None:
            raise InvalidProblem("out is given inside a traced function; return the result, and give out to the engine")
        return record_convolution(recording, Settings(*frozen(settings)), first, second, bias, as_function(epilogue))

    library = LIBRARIES.get(type(first)) or library_of(first, array_names(settings, 2, False, False)[0])
    (options, stream), short_key = current_options(), None
    if epilogue is None and out is None and stream is None and (seen := library.at_a_glance(first, second, bias)):
        signature, addresses, own_stream = seen
        try:
            shortcut = call_cache.shortcuts.get(short_key := (options, settings, signature))
        except TypeError:  # a list where a tuple would do
            shortcut = call_cache.shortcuts.get(short_key := (options, frozen(settings), signature))
        if shortcut:
            return shortcut(addresses, own_stream) if addresses else shortcut(first, second, bias)

    traced = IDENTITY if epilogue is None else trace(epilogue)
    arrays = [first, second] if bias is None else [first, second, bias]
    if library.tracks(arrays if traced is IDENTITY and out is None else [*arrays, out, *traced.arrays]):
        return _tracked().convolve_tracked(settings, options, stream, first, second, bias, traced, out, short_key)
    try:
        return launch(options, stream, settings, library, library.autocast(arrays, stream), traced, out, short_key)
    except TracedByJax:  # any of the arrays may be the tracer, and looking at each first would slow every call
        from convsmith.ops.jax.transforms import convolve_traced
    return convolve_traced(settings, options, stream, [first, second, bias][: 2 + (bias is not None)], traced, out)


@cache
def _tracked() -> ModuleType:
    from convsmith.ops.autograd import tracked

    return tracked
