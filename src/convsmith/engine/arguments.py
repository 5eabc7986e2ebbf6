"""How the arguments of a module or a function become an engine's inputs.

An argument may nest in lists, tuples and dicts. Its *form* says in words what lies at each path within it, such as
{"extra": "a dict of 'mask', 'scale'", "extra.mask": "an array", "extra.scale": "0.5"}. An array's path names its input.
Two calls can share a trace if their forms are equal.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from convsmith.errors import InvalidProblem
from convsmith.runtime.arrays import is_array

Form = dict[str, str]
_ARRAY = "an array"


def _fixed(value: Any, path: str) -> str:
    """Only what cannot change is fixed. A trace never draws from a generator, so any will do."""
    kind = f"{type(value).__module__}.{type(value).__name__}"
    if value is None or isinstance(value, int | float | str | Enum) or kind in ("torch.dtype", "torch.device"):
        return repr(value)
    if kind == "torch._C.Generator":
        return "a generator"
    raise InvalidProblem(
        f"{path} is a {type(value).__name__}; an argument must be an array, a number, a string or None, "
        "or a list, tuple or dict of those"
    )


def mapped(value: Any, path: str, form: Form, visit: Callable[[str, Any], Any]) -> Any:
    """A copy of the value with what `visit` makes of each array and its path. It fills in the form."""
    if path in form:
        raise InvalidProblem(f"two arguments would both be called {path!r}; rename one")
    if isinstance(value, np.generic) or is_array(value):
        form[path] = _ARRAY
        return visit(path, np.asarray(value) if isinstance(value, np.generic) else value)
    if isinstance(value, Mapping):
        form[path] = f"a dict of {', '.join(map(repr, value)) or 'nothing'}"
        return {key: mapped(member, f"{path}.{key}", form, visit) for key, member in value.items()}
    if isinstance(value, list | tuple):
        form[path] = f"a sequence of {len(value)}"
        members = (mapped(member, f"{path}.{index}", form, visit) for index, member in enumerate(value))
        return getattr(value, "_make", type(value))(members)
    form[path] = _fixed(value, path)
    return value


def _form_of(value: Any, name: str) -> tuple[Form, dict[str, Any]]:
    form, arrays = Form(), dict[str, Any]()
    mapped(value, name, form, arrays.__setitem__)
    return form, arrays


class Arguments(NamedTuple):
    """Engine files store this, so the fields' names may never change."""

    positional: list[str]  # the names of the parameters that may be given by position
    rest: str  # the name that further ones are numbered under, if the function takes any
    defaults: dict[str, Form]
    form: Form  # of the examples, less those that equal their defaults

    @classmethod
    def of(cls, function: Callable[..., Any], given: Sequence[Any], named: Mapping[str, Any]) -> "Arguments":
        try:
            signature = inspect.signature(function)
        except ValueError:
            return cls([], "input", {}, {}).for_call(given, named)[0]
        try:
            signature.bind(*given, **named)
        except TypeError as error:
            what = f"{len(given)} examples" + (f" with the keywords {', '.join(named)}" if named else "")
            raise InvalidProblem(f"the model takes {signature}, and {what} do not fit that: {error}") from None
        parameters, defaults = signature.parameters.values(), {}
        for each in parameters:
            with suppress(InvalidProblem):  # no call can equal such a default
                if each.default is not each.empty and not (found := _form_of(each.default, each.name))[1]:
                    defaults[each.name] = found[0]
        positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        rest = next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), "")
        return cls(positional, rest, defaults, {}).for_call(given, named)[0]

    def names(self, count: int) -> list[str]:
        """Of that many positional arguments."""
        further = count - len(self.positional)
        if further > 0 and not self.rest:
            raise InvalidProblem(
                f"{count} inputs are given, but the model takes {', '.join(self.positional) or 'none'}"
            )
        return [*self.positional[:count], *(f"{self.rest}_{index}" for index in range(further))]

    def for_call(self, given: Sequence[Any], named: Mapping[str, Any]) -> tuple["Arguments", dict[str, Any]]:
        """With the form of this call; and its arrays, by their paths."""
        values, form, arrays = dict(zip(self.names(len(given)), given, strict=True)), Form(), dict[str, Any]()
        if twice := values.keys() & named.keys():
            raise InvalidProblem(f"input {min(twice)!r} is given twice")
        for name, value in (values | dict(named)).items():
            own, own_arrays = _form_of(value, name)
            if own != self.defaults.get(name):
                form |= own
                arrays |= own_arrays
        return self._replace(form=form), arrays

    @property
    def inputs(self) -> list[str]:
        return [path for path, what in self.form.items() if what == _ARRAY]

    @property
    def is_flat(self) -> bool:
        """Whether the inputs are just the first arguments."""
        fits = bool(self.rest) or len(self.form) <= len(self.positional)
        return fits and list(self.form.items()) == [(name, _ARRAY) for name in self.names(len(self.form))]

    def difference(self, call: "Arguments") -> str:
        path = next(path for path in call.form | self.form if call.form.get(path) != self.form.get(path))
        default = self.defaults.get(path, {}).get(path, "left out")
        return f"{path} is {call.form.get(path, default)}, and it was {self.form.get(path, default)} in the examples"


class Example:
    """A call without its arrays, which can be made again with others."""

    def __init__(self, arguments: Arguments, given: Sequence[Any], named: Mapping[str, Any]) -> None:
        self._names = arguments.names(len(given))
        values = dict(zip(self._names, given, strict=True)) | dict(named)
        self._values = {name: mapped(value, name, {}, lambda *_: np.empty(0)) for name, value in values.items()}

    def call(self, function: Callable[..., Any], arrays: Mapping[str, Any]) -> Any:
        values = {name: mapped(value, name, {}, lambda path, _: arrays[path]) for name, value in self._values.items()}
        given = [values.pop(name) for name in self._names]
        return function(*given, **values)
