"""Traces an epilogue function into an expression, and the arrays and scalars that fill its slots."""

import numbers
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple, NoReturn

from convsmith.errors import InvalidProblem
from convsmith.ops.trace_network import current_trace
from convsmith.runtime.arrays import library_of
from convsmith.spec.expression import ACCUMULATOR, OPERAND, SCALAR, Expression, Instruction
from convsmith.spec.functions import FUNCTIONS

MAX_STEPS, MAX_OPERANDS = 256, 16
ACTIVATIONS = tuple(name for name, function in FUNCTIONS.items() if function.defaults is not None)
_ALLOWED = "an epilogue may use + - * /, scalars, arrays, and convsmith's functions such as cs.relu"


class Traced(NamedTuple):
    expression: Expression
    arrays: tuple[Any, ...] = ()
    scalars: tuple[float, ...] = ()


IDENTITY = Traced(Expression())


class _Tape:
    def __init__(self) -> None:
        self.instructions = [Instruction(ACCUMULATOR)]
        self.arrays: list[Any] = []
        self.scalars: list[float] = []
        self._array_steps: dict[int, int] = {}

    def record(self, step: Instruction) -> int:
        if len(self.instructions) == MAX_STEPS or len(self.arrays) > MAX_OPERANDS:
            raise InvalidProblem(f"epilogue is too long: the limits are {MAX_STEPS} steps and {MAX_OPERANDS} arrays")
        self.instructions.append(step)
        return len(self.instructions) - 1

    def step_of(self, value: Any) -> int:
        if isinstance(value, Value):
            if value.tape is not self:
                raise InvalidProblem("epilogue uses a value that was kept from another call's epilogue")
            return value.step
        if isinstance(value, float | numbers.Real) or type(value).__module__ == "ml_dtypes":
            self.scalars.append(float(value))
            return self.record(Instruction(SCALAR, (len(self.scalars) - 1,)))
        if id(value) not in self._array_steps:
            library_of(value, "a value in the epilogue")
            self.arrays.append(value)
            self._array_steps[id(value)] = self.record(Instruction(OPERAND, (len(self.arrays) - 1,)))
        return self._array_steps[id(value)]


_tape: ContextVar[_Tape | None] = ContextVar("convsmith_tape", default=None)


def is_compiled_by_torch(value: Any) -> bool:
    """Whether `torch.compile` is tracing this code on a tensor. What it meets until it knows must be plain Python.

    That rules out `sys.modules`: PyTorch 2.11 walks through all of it, and fails if a lazy module imports meanwhile.
    """
    if not hasattr(value, "__torch_function__"):
        return False
    import torch

    return torch.compiler.is_dynamo_compiling() and isinstance(value, torch.Tensor)


def apply(name: str, *arguments: Any) -> Any:
    """Add one function of the table to the epilogue or the network that is being traced."""
    if is_compiled_by_torch(arguments[0]) or is_compiled_by_torch(arguments[-1]):
        from convsmith.ops.autograd.epilogues import apply_in_torch

        return apply_in_torch(name, *arguments)
    if (tape := _tape.get()) is None:
        if (network := current_trace.get()) is not None:
            return network.arithmetic("Apply", name, *arguments, function=name)
        raise InvalidProblem(
            f"{name} is for use inside an epilogue, as in epilogue=lambda y: cs.relu(y + skip), "
            "or in a function given to cs.compile"
        )
    return Value(tape, tape.record(Instruction(name, tuple(map(tape.step_of, arguments)))))


def _operator(name: str) -> tuple[Callable[..., "Value"], Callable[..., "Value"]]:
    return (lambda self, other: apply(name, self, other)), (lambda self, other: apply(name, other, self))


class Value:
    """What an epilogue function receives and returns: a step of the expression, not an array."""

    __slots__ = ("step", "tape")
    __array_ufunc__ = None  # so that `array + value` comes to us

    def __init__(self, tape: _Tape, step: int) -> None:
        self.tape, self.step = tape, step

    __add__, __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("subtract")
    __mul__, __rmul__ = _operator("multiply")
    __truediv__, __rtruediv__ = _operator("divide")

    def __neg__(self) -> Any:
        return apply("negative", self)

    def __abs__(self) -> Any:
        return apply("abs", self)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise InvalidProblem(
            f"epilogue compares, branches on or converts its value, which cannot be traced; {_ALLOWED}"
        )

    __bool__ = __float__ = __array__ = __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _refuse


def trace(epilogue: Any) -> Traced:
    if isinstance(epilogue, str):
        return _named(epilogue)
    function, token = as_function(epilogue), _tape.set(tape := _Tape())
    try:
        result = function(Value(tape, 0))
    except (TypeError, AttributeError) as error:
        raise InvalidProblem(f"epilogue could not be traced ({error}); {_ALLOWED}") from error
    finally:
        _tape.reset(token)
    if not isinstance(result, Value):
        raise InvalidProblem(
            f"epilogue returned a {type(result).__name__}; it must return an expression of its argument"
        )
    last = tape.step_of(result)
    steps = tuple(tape.instructions[: last + 1])  # what was recorded later is not used
    used = {kind: sum(step.name == kind for step in steps) for kind in (OPERAND, SCALAR)}
    return Traced(Expression(steps), tuple(tape.arrays[: used[OPERAND]]), tuple(tape.scalars[: used[SCALAR]]))


@cache
def _named(name: str) -> Traced:
    return trace(as_function(name))


def as_function(epilogue: Any) -> Any:
    """None stays None."""
    if isinstance(epilogue, str):
        if epilogue not in ACTIVATIONS:
            raise InvalidProblem(f"epilogue is {epilogue!r}; it must be a function, or one of {', '.join(ACTIVATIONS)}")
        return lambda y: apply(epilogue, y, *FUNCTIONS[epilogue].defaults or ())
    if epilogue is not None and not callable(epilogue):
        raise InvalidProblem(f"epilogue is {epilogue!r}; it must be an activation's name or a function")
    return epilogue
