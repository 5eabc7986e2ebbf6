"""`Dim`, by which a user gives the range of an open size."""

from dataclasses import KW_ONLY, dataclass
from numbers import Integral

from convsmith.errors import InvalidProblem, Unsupported
from convsmith.spec.sizes import Undecided
from convsmith.spec.terms import Range

_LIMIT = 2**30


@dataclass(frozen=True)
class Dim:
    """A size that takes the values `min`, `min + step`, ... `max`, for use in the `shapes` of `compile`.

    Axes with the same Dim always have the same size. Kernels are chosen for a few sizes across the range, and `opt` is
    one of those.
    """

    name: str
    _: KW_ONLY
    min: int = 1
    max: int
    opt: int | None = None
    step: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise InvalidProblem(f"a Dim's name is {self.name!r}; it must be a string, as in Dim('batch', max=64)")
        for field in ("min", "max", "step", *(() if self.opt is None else ("opt",))):
            value = getattr(self, field)
            if not isinstance(value, Integral) or isinstance(value, bool) or not 1 <= int(value) < _LIMIT:
                raise InvalidProblem(f"{field} of Dim {self.name!r} is {value!r}; it must be an integer from 1 to 2^30")
            object.__setattr__(self, field, int(value))
        if self.max < self.min or (self.max - self.min) % self.step:
            raise InvalidProblem(
                f"max of Dim {self.name!r} is {self.max}; it must be min, {self.min}, plus whole steps of {self.step}"
            )
        if self.opt is not None and self.opt not in range_of(self).values:
            raise InvalidProblem(f"opt of Dim {self.name!r} is {self.opt}; it must be a value of {range_of(self)}")


def range_of(dim: Dim) -> Range:
    whole = Range(dim.name, dim.min, dim.max, dim.step)
    return whole._replace(typical=dim.opt or whole.middle)


def unfit_for_ranges(error: Undecided) -> Unsupported:
    return Unsupported(
        f"the model cannot be built once for these ranges: {error}. Narrow the range, give it a step, or open the "
        "size with None, which builds at the first sight of each value"
    )
