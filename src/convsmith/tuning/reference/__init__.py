"""What the tuner holds a candidate's results to, by the kind of problem."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

from convsmith.spec.conv import ConvProblem
from convsmith.spec.problem import Problem
from convsmith.spec.transposed import has_border
from convsmith.tuning.reference.agreement import Agreement
from convsmith.tuning.reference.attention import AttentionReference
from convsmith.tuning.reference.conv import ConvReference
from convsmith.tuning.reference.filter import FilterReference
from convsmith.tuning.reference.gradients import BorderReference, WgradReference


class Reference(Protocol):
    """Judges samples of one result."""

    is_independent: bool  # it is computed on the CPU, so a mismatch proves that a kernel is wrong

    @property
    def patterns(self) -> Sequence[NDArray[Any]]:
        """For each of the problem's tensors, the values that its memory repeats."""

    @property
    def offsets(self) -> NDArray[Any]:
        """Of the sampled elements, in the result."""

    def mismatch(self, values: NDArray[Any]) -> str | None:
        """The first of the samples that is wrong, in words."""


def _dgrad_reference(problem: ConvProblem, scalars: Sequence[float]) -> Reference:
    return (BorderReference if has_border(problem) else ConvReference)(problem, scalars)


_INDEPENDENT: dict[str, Callable[[Any, Sequence[float]], Reference]] = {
    **dict.fromkeys(("fprop", "fprop3d"), ConvReference),
    **dict.fromkeys(("dgrad", "dgrad3d"), _dgrad_reference),
    **dict.fromkeys(("wgrad", "wgrad3d"), WgradReference),
    "filter": FilterReference,
    "attention": AttentionReference,
}


def references_for(problem: Problem, scalars: Sequence[float]) -> dict[int, Reference]:
    """One for each result, by its index among the tensors. They all have the same patterns."""
    independent = _INDEPENDENT.get(problem.kind)
    return {i: independent(problem, scalars) if independent else Agreement(problem, i) for i in problem.written}
