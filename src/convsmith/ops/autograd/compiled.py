"""What `torch.compile` traces of a public call. It steps over the checks, and meets them on fake tensors later."""

from typing import Any

import torch

from convsmith.ops.autograd import tracked
from convsmith.ops.autograd.derivatives import run
from convsmith.ops.autograd.recipe import recipe_for
from convsmith.ops.trace_epilogue import as_function
from convsmith.settings import current_options
from convsmith.spec.functions import EXACT_ACTIVATIONS


def _convolved(settings: tuple[Any, ...], first: Any, second: Any, bias: Any, wide: bool) -> Any:
    return recipe_for(settings, current_options()[0], wide, first, second, bias)(first, second, bias, run)


def _downcast(result: Any, settings: tuple[Any, ...], first: Any, out: Any) -> Any:
    return result.to(tracked.result_type(settings, first, out))


torch.compiler.allow_in_graph([_convolved, _downcast])


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _outside_the_graph(function: Any, *arguments: Any) -> Any:
    return function(*arguments)


def convolve_compiled(
    eager: Any, settings: tuple[Any, ...], first: Any, second: Any, bias: Any, epilogue: Any, out: Any
) -> Any:
    if tracked.is_quantised(settings, first, out):  # PyTorch's own operators would round it otherwise
        return _outside_the_graph(eager, settings, first, second, bias, epilogue, out)
    if epilogue is None and out is None:
        return _convolved(settings, first, second, bias, False)
    wide = out is not None or not (isinstance(epilogue, str) and epilogue in EXACT_ACTIVATIONS)
    result = tracked.finished(_convolved(settings, first, second, bias, wide), as_function(epilogue), out)
    result = _downcast(result, settings, first, out)
    return result if out is None else out.copy_(result)
