"""Options: where and how operators run. They nest, belong to the thread or task, and default to the environment."""

import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import lru_cache, wraps
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec

from convsmith.errors import InvalidProblem

TUNE_MODES = ("off", "estimate", "quick", "full")
P = ParamSpec("P")
Pin = tuple[str, int | str | bool]
Stream = tuple[int | None, object]  # a handle, and what keeps it alive
NO_STREAM: Stream = (None, None)


class Options(NamedTuple):
    """Everything that decides which plan a call gets. The stream does not, and is kept apart."""

    device: str = "auto"
    arch: str | None = None
    tune: str = "off"
    family: str | None = None
    config: tuple[Pin, ...] = ()
    cache: str | None = None


class _Scope(NamedTuple):
    overrides: tuple[tuple[str, Any], ...] = ()
    stream: int | None = None
    stream_owner: object = None


_ROOT_SCOPE = _Scope()
_scope: ContextVar[_Scope] = ContextVar("convsmith_options", default=_ROOT_SCOPE)

# Every call reads the environment. Missing a name in os.environ costs a raised exception, about 1 us each, so the
# look-ups that key the cache below go to the dictionary behind it.
_VARIABLES = {name: f"CONVSMITH_{name.upper()}" for name in ("device", "arch", "tune", "cache")}
_peek = getattr(os.environ, "_data", os.environ).get
_DEVICE, _ARCH, _TUNE, _CACHE = map(getattr(os.environ, "encodekey", str), _VARIABLES.values())


def _only_what_is_given(documented: Callable[P, None]) -> Callable[P, AbstractContextManager[None]]:
    """An option that is left out keeps its outer value, so the defaults in the signature must not be filled in."""

    @wraps(documented)
    def enter(*args: P.args, **kwargs: P.kwargs) -> AbstractContextManager[None]:
        return _scope_with(signature.bind(*args, **kwargs).arguments)

    signature = inspect.signature(documented)
    return enter


@contextmanager
def _scope_with(given: Mapping[str, Any]) -> Iterator[None]:
    checked = {name: _checked(name, value, name) for name, value in given.items() if name != "stream"}
    scope = _scope.get()
    scope = scope._replace(overrides=tuple((dict(scope.overrides) | checked).items()))
    if "stream" in given:
        scope = scope._replace(stream=_stream_handle(given["stream"]), stream_owner=given["stream"])
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


@_only_what_is_given
def options(
    device: str = "auto",
    arch: str | None = None,
    tune: str = "off",
    family: str | None = None,
    config: Mapping[str, int | str | bool] | None = None,
    stream: object = None,
) -> None:
    """Set options for the calls inside a `with` block. Whatever is left out keeps its outer value.

    Args:
        device: "auto", "cuda", "cuda:N", "cpu" or "emulator".
        arch: build for this GPU, such as "sm_75", within its limits. None is the GPU at hand.
        tune: "off" takes a saved result if there is one, else the best estimate; "estimate" ignores
            saved results; "quick" times the most promising few candidates, and "full" all, and both save the result.
        family: force a kernel family: "wgmma", "mma", "simt", "stem", "depthwise", "banded", "filter",
            "sequence" or "winograd".
        config: pin some of a family's choices, such as {"split_k": 4}.
        stream: a stream object or handle, in place of the array library's current one.
    """


def current_options() -> tuple[Options, int | None]:
    """The options in force, and the handle of the stream that they name, if any."""
    overrides, stream, _ = _scope.get()
    return _resolve(overrides, _peek(_DEVICE), _peek(_ARCH), _peek(_TUNE), _peek(_CACHE)), stream


def current_stream() -> Stream:
    """The stream option, for an engine to keep."""
    return _scope.get()[1:]


def cache_folder() -> Path:
    """Where binaries and tuning results are kept. It need not exist."""
    if moved := os.environ.get(_VARIABLES["cache"]):
        return Path(moved).expanduser()
    from platformdirs import user_cache_path

    return user_cache_path("convsmith", appauthor=False)


@lru_cache(maxsize=256)
def _resolve(overrides: tuple[tuple[str, Any], ...], *_environment: object) -> Options:
    values = dict(overrides)
    for name, variable in _VARIABLES.items():
        if name not in values and (text := os.environ.get(variable)):
            values[name] = _checked(name, text, variable)
    return Options(**values)


def _checked(name: str, value: Any, origin: str) -> Any:
    def require(valid: object, needed: str) -> None:
        if not valid:
            raise InvalidProblem(f"{origin} is {value!r}; it must be {needed}")

    def matches(pattern: str) -> bool:
        return isinstance(value, str) and re.fullmatch(pattern, value) is not None

    match name:
        case "device":
            require(matches(r"auto|cpu|emulator|cuda(:\d+)?"), "'auto', 'cuda', 'cuda:N', 'cpu' or 'emulator'")
        case "arch":
            require(value is None or matches(r"sm_[1-9]\d{1,2}a?"), "a name such as 'sm_75' or 'sm_90'")
            return value and value.removesuffix("a")
        case "tune":
            require(isinstance(value, str) and value in TUNE_MODES, f"one of {', '.join(map(repr, TUNE_MODES))}")
        case "family":
            require(value is None or isinstance(value, str), "a family's name, such as 'mma'")
        case "config":
            require(value is None or isinstance(value, Mapping), "a mapping such as {'split_k': 4}")
            pins = dict(value or {}).items()
            plain = all(isinstance(field, str) and isinstance(choice, int | str) for field, choice in pins)
            require(plain, "a mapping from names to integers, booleans or strings")
            return tuple(sorted(pins))
    return value


def _stream_handle(stream: Any) -> int | None:
    if stream is None:
        return None
    if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        return int((protocol() if callable(protocol) else protocol)[1])
    for attribute in ("cuda_stream", "ptr"):  # PyTorch and CuPy, before they had the protocol
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if hasattr(stream, "__int__") and not isinstance(stream, bool | float) and int(stream) >= 0:
        return int(stream)
    raise InvalidProblem(f"stream is {stream!r}; it must be a CUDA stream object or its integer handle")
