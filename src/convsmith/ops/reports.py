"""`explain` and `tune`: what a call would run."""

import inspect
from collections.abc import Callable
from typing import Any

from convsmith.errors import InvalidProblem
from convsmith.execute.executable import program_for
from convsmith.execute.report import Report, Timing, report
from convsmith.execute.route import route
from convsmith.ops import conv, gradients
from convsmith.ops.attention import report_attention, scaled_dot_product_attention
from convsmith.ops.call_cache import forget_untuned
from convsmith.ops.directions import CONVOLUTION, INPUT_GRADIENT, OPERATORS, TRANSPOSED, WEIGHT_GRADIENT, Settings
from convsmith.ops.filters.call import report_filter
from convsmith.ops.filters.public import RECIPES
from convsmith.ops.launch import array_names, examine
from convsmith.ops.trace_epilogue import IDENTITY, trace
from convsmith.runtime.arrays import library_of
from convsmith.settings import current_options

# Each one's axes, its operator, and the argument that is its settings' size.
_CONVOLUTIONS: dict[Callable[..., Any], tuple[int, str, str]] = {
    getattr(module, name.format(dims)): (dims, operator, size)
    for dims in (1, 2, 3)
    for module, name, operator, size in (
        (conv, "conv{}d", CONVOLUTION, ""),
        (gradients, "conv_transpose{}d", TRANSPOSED, "output_padding"),
        (gradients, "conv{}d_input", INPUT_GRADIENT, "input_size"),
        (gradients, "conv{}d_weight", WEIGHT_GRADIENT, "weight_size"),
    )
}


def explain(operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Report what `operator(*args, **kwargs)` would launch, and run nothing. Arrays may be `cs.symbol`s."""
    return _report(operator, args, kwargs, Timing.NOTHING)


def tune(operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Like `explain`, but check and time the candidates on the GPU, and save the winner for later calls.

    It times all of them, or the most promising few under `cs.options(tune="quick")`, on scratch arrays.
    """
    tuned = _report(operator, args, kwargs, Timing.CANDIDATES)
    forget_untuned()
    return tuned


def measure(operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Like `explain`, with the time of that one plan if it runs on a GPU."""
    return _report(operator, args, kwargs, Timing.CHOICE)


def _report(operator: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], timing: Timing) -> Report:
    if not callable(operator) or operator not in {*_CONVOLUTIONS, *RECIPES, scaled_dot_product_attention}:
        raise InvalidProblem(
            f"the operator is a {type(operator).__name__}; "
            "it must be a convolution such as cs.conv2d, cs.scaled_dot_product_attention, or a filter of cs.ndimage"
        )
    if operator in RECIPES:
        return report_filter(RECIPES[operator](*args, **kwargs), timing)
    bound = inspect.signature(operator).bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    if operator is scaled_dot_product_attention:
        return report_attention(given, timing)
    traced = IDENTITY if given["epilogue"] is None else trace(given["epilogue"])

    dims, kind, size = _CONVOLUTIONS[operator]
    shared = {name: given[name] for name in Settings._fields if name in given}
    settings = Settings(dims, **shared, operator=kind, size=given.get(size))
    has_bias, has_out = given.get("bias") is not None, given["out"] is not None
    names = array_names(settings, 2 + [has_bias, has_out].count(True) + len(traced.arrays), has_bias, has_out)
    arrays = dict(zip(names, [*(given[name] for name in names if name in given), *traced.arrays], strict=True))
    arrays = {
        name: array.detach() if getattr(array, "requires_grad", False) else array for name, array in arrays.items()
    }
    library, operands = (
        library_of(arrays[names[0]], names[0]),
        [*OPERATORS[kind].operands, *(["bias"] if has_bias else [])],
    )
    casts = []
    for name, cast in zip(operands, library.autocast([arrays[name] for name in operands], None), strict=True):
        if cast is not arrays[name]:
            casts.append(f"autocast has PyTorch convert {name} to {cast.dtype} first")
        arrays[name] = cast

    options, _ = current_options()
    signatures = [library_of(array, name).describe(array, 0, [])[0] for name, array in arrays.items()]
    statement, residence = examine(settings, traced.expression, names, signatures)
    way = route(options, residence, runs=timing is not Timing.NOTHING)
    return report(
        program_for(statement.problem, way),
        way,
        options,
        subject=str(statement.problem),
        result=str(statement.result),
        notes=[*casts, *statement.notes],
        scalars=traced.scalars,
        timing=timing,
    )
