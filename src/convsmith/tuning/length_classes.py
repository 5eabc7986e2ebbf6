"""Untuned choices for 1-D operators. Their length often changes at every call, and each new kernel takes a compile.

So lengths fall into classes, and all of a class take the config that is best for one length in its middle. The choice
depends on the problem alone, and not on which kernels have been compiled, so a call gives the same bits in any process.
"""

from dataclasses import replace
from functools import lru_cache

from convsmith.settings import Options
from convsmith.spec.conv import INPUT, NO_AXIS, SECOND, ConvProblem, WgradProblem
from convsmith.spec.problem import Problem
from convsmith.spec.target import Target
from convsmith.tuning.saved import restored
from convsmith.tuning.select import Choice, rank

_CLASS_BITS = 3  # the longest of a class is 8 times the shortest
_SHORTEST, _VECTOR = 32, 8


def _representative(problem: ConvProblem) -> ConvProblem | None:
    """With dense tensors. If its rows are contiguous, they are whole vectors only if the problem's are."""
    length, batch = problem.width.size, problem.input.shape[0]
    doublings = (length // _SHORTEST).bit_length() - 1
    middle = 3 * _SHORTEST << doublings // _CLASS_BITS * _CLASS_BITS
    width = replace(problem.width, size=middle + bool(problem.input.is_planar and length % _VECTOR))
    if width.outputs < 2:
        return None
    is_wgrad, tensors = isinstance(problem, WgradProblem), list(problem.tensors)
    for index, tensor in enumerate(tensors):
        if index == INPUT or (index == SECOND) == is_wgrad:
            side = width.size if index == INPUT else width.outputs
            tensors[index] = replace(
                tensor, shape=(1 << (batch - 1).bit_length(), *tensor.shape[1:3], side)
            ).compacted()
    return replace(problem.with_tensors(tensors), axes=(NO_AXIS, width))


@lru_cache(maxsize=256)
def _best_few(problem: ConvProblem, target: Target) -> list[Choice]:
    return rank(problem, target, Options()).in_untuned_order()[:16]


def choice_by_class(problem: Problem, target: Target, options: Options) -> Choice | None:
    """None for any other problem, for pinned choices, and where nothing that suits the class can run this one."""
    if not isinstance(problem, ConvProblem) or problem.axes[:-1] != (NO_AXIS,) or options.family or options.config:
        return None
    if not problem.has_work or min(problem.width.size, problem.width.outputs) < _SHORTEST:
        return None
    best = _best_few(middle, target) if (middle := _representative(problem)) else ()
    return next(filter(None, (restored(problem, target, each.family, each.config._asdict()) for each in best)), None)
