"""Between JSON and our frozen records, led by their annotations. Every JSON file of ours is checked by this."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import cache
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from convsmith.spec.sizes import Size

T = TypeVar("T")
Decoder = Callable[[Any], Any]


def encoded(value: Any) -> Any:
    """A record becomes an object of its fields, and an enum its name."""
    if isinstance(value, Enum):
        return value.name
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: encoded(each) for key, each in value.items()}
    return [encoded(each) for each in value] if isinstance(value, list | tuple) else value


def decoded(kind: type[T], value: Any) -> T:
    """The inverse. Raises TypeError or ValueError unless the value fits. Entries that the record lacks are ignored."""
    record: T = _decoder(kind)(value)  # type: ignore[arg-type]
    return record


def _checked(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{value!r:.40} is not of the right kind")
    return value


def _one_of(choices: Mapping[Any, Any]) -> Decoder:
    def decode(value: Any) -> Any:
        if value not in choices:
            raise ValueError(f"{value!r:.40} is none of {', '.join(map(str, choices))}")
        return choices[value]

    return decode


def _first_of(decoders: Sequence[Decoder]) -> Decoder:
    def decode(value: Any) -> Any:
        for decoder in decoders[:-1]:
            try:
                return decoder(value)
            except (TypeError, ValueError):
                continue
        return decoders[-1](value)

    return decode


@cache
def _decoder(kind: Any) -> Decoder:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        return _one_of({each: each for each in arguments})
    inner = [_decoder(each) for each in arguments if each is not ...]
    if origin in (Union, UnionType):
        return _first_of(inner)
    if origin in (dict, Mapping):
        return lambda value: {key: inner[1](each) for key, each in _checked(value, dict).items()}
    if origin is tuple and ... not in arguments:
        return lambda value: tuple(decode(each) for decode, each in zip(inner, _checked(value, list), strict=True))
    if origin is not None:
        return lambda value: (list if origin is list else tuple)(map(inner[0], _checked(value, list)))
    if kind is Any:
        return lambda value: value
    if issubclass(kind, Enum):
        return _one_of(kind.__members__)
    if fields := {name: _decoder(each) for name, each in get_type_hints(kind).items()}:
        return lambda value: kind(**{n: fields[n](each) for n, each in _checked(value, dict).items() if n in fields})
    return lambda value: _checked(value, {float: int | float, int: int | Size}.get(kind, kind))
