"""Runs a float network on sample data, and finds the range that each value should be quantised to."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.engine.accuracy_check import each_result
from convsmith.engine.dispatch import Caller, in_order, on_the_host
from convsmith.engine.network import Network, Types
from convsmith.engine.program_cache import ProgramCache
from convsmith.errors import InvalidProblem, Unsupported
from convsmith.execute.route import Route
from convsmith.graph.model import Port
from convsmith.graph.segments import segments_of
from convsmith.program.program import Step
from convsmith.settings import Options
from convsmith.spec.dtype import EIGHT_BIT, FLOATS, DType

_QUANTISED_OPERATORS = ("DequantizeLinear", "QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger")
# A magnitude's bin is the first bits of its float32: 32 to an octave, and all of them in one pass over the data.
_BIN_SHIFT = 18
_BINS = 0x7F800000 >> _BIN_SHIFT


class _Histogram:
    def __init__(self) -> None:
        self._counts, self._low, self._high = np.zeros(_BINS), 0.0, 0.0

    def add(self, name: str, values: NDArray[Any]) -> None:
        with np.errstate(over="ignore"):
            flat = values.ravel("K").astype(np.float32, copy=False)
        low, high = float(flat.min(initial=0)), float(flat.max(initial=0))
        if not np.isfinite([low, high]).all():
            raise InvalidProblem(f"on the calibration data, {name!r} holds an infinity or NaN, and so has no range")
        self._low, self._high = min(self._low, low), max(self._high, high)
        self._counts += np.bincount((flat.view(np.uint32) & 0x7FFFFFFF) >> _BIN_SHIFT, minlength=_BINS)

    def span(self, dtype: DType) -> tuple[float, float]:
        """For integers, the one of least squared error: clipping a few outliers refines every other value."""
        size = max(-self._low, self._high)
        if dtype.is_integer and size:
            bins = np.flatnonzero(self._counts)
            middles = ((2 * bins + 1) << (_BIN_SHIFT - 1)).astype(np.uint32).view(np.float32).astype(np.float64)
            limits = size * np.geomspace(1, 1 / 16, 64)[:, None]
            rounding = np.minimum((limits / (127 if self._low < 0 else 255)) ** 2 / 12, middles**2)
            errors = np.where(middles > limits, (np.minimum(middles, size) - limits) ** 2, rounding)
            size = float(limits[np.argmin(errors @ self._counts[bins]), 0])
        return -size if self._low < 0 else 0.0, size


def _batches(calibration: Any, ports: Sequence[Port]) -> Iterator[list[Any]]:
    """Each holds an array for every input. A data loader's may have labels after those."""
    if hasattr(calibration, "shape") or isinstance(calibration, Mapping):
        calibration = [calibration]
    if not isinstance(calibration, Iterable) or isinstance(calibration, str | bytes):
        raise InvalidProblem(f"calibration is a {type(calibration).__name__}; it must be batches of the model's inputs")
    for number, batch in enumerate(calibration, 1):
        given = batch[: len(ports)] if isinstance(batch, list | tuple) else [batch]
        arrays = (
            in_order(ports, (), batch, "input") if isinstance(batch, Mapping) else in_order(ports, given, {}, "input")
        )
        if lacking := [port.name for port, array in zip(ports, arrays, strict=True) if array is None]:
            raise InvalidProblem(f"batch {number} of calibration lacks the input {lacking[0]!r}")
        copies = [
            on_the_host(array.detach() if hasattr(array, "detach") else array, f"batch {number} of calibration")
            for array in arrays
        ]
        yield [
            each.astype(DType[port.dtype].numpy)
            if DType[each.dtype.name] in FLOATS and DType[port.dtype] in FLOATS
            else each
            for port, each in zip(ports, copies, strict=True)
        ]


def _regrouped(batches: Iterable[list[Any]], ports: Sequence[Port]) -> Iterator[list[Any]]:
    """For a model whose batch size is fixed. The last batch is filled up with repeats."""
    sizes = {port.shape[0] if port.shape else None for port in ports}
    size, waiting = sizes.pop() if len(sizes) == 1 else None, list[Any]()
    for batch in batches:
        pairs = list(zip(ports, batch, strict=True))
        if not isinstance(size, int) or not size or any(len(port.shape or ()) != each.ndim for port, each in pairs):
            yield batch
            continue
        waiting += zip(*batch, strict=False)
        while len(waiting) >= size:
            yield _stacked(waiting[:size])
            del waiting[:size]
    if waiting and isinstance(size, int):
        yield _stacked([waiting[index % len(waiting)] for index in range(size)])


def _stacked(samples: Sequence[Sequence[Any]]) -> list[Any]:
    columns = list(zip(*samples, strict=True))
    if any(len({each.shape for each in column}) > 1 for column in columns):
        raise InvalidProblem(
            "the batches of calibration differ in more than their first size, and the model's is fixed"
        )
    return [np.stack(column) for column in columns]


def calibrated(network: Network, types: Types, route: Route, calibration: Any) -> Types:
    """The types with their ranges, if they need any. The data runs on the route's GPU, or else on the CPU."""
    if types.dtype is None or types.dtype not in EIGHT_BIT:
        if calibration is not None:
            raise InvalidProblem("calibration is given, which serves dtype='int8' and dtype='float8_e4m3fn' alone")
        return types
    if calibration is None:
        model = network.models[0]
        if any(each.operator in _QUANTISED_OPERATORS for each in model.operations):
            return types
        raise InvalidProblem(
            f"dtype is {types.dtype}, but the model has no scales. Give sample inputs, with calibration=batches or "
            "--calibrate FOLDER; or a quantised ONNX model (QDQ, QLinearConv or ConvInteger); or choose float16"
        )

    if segments := segments_of(network.models[0]):
        name, node = next(iter(segments[0].waits.items()))
        raise Unsupported(
            f"node {node!r} computes a size, {name!r}, so the model cannot be calibrated; cut it there with outputs="
        )
    programs = ProgramCache(
        network,
        Types(keep_float32=types.keep_float32),
        route if route.gpu else Route("cpu"),
        Options(),
        calibrates=True,
        exact=True,
    )
    caller, histograms = Caller(programs, network.inputs, network.outputs), dict[str, _Histogram]()

    def note(name: str, values: NDArray[Any]) -> None:
        if DType[values.dtype.name] in FLOATS:
            histograms.setdefault(name, _Histogram()).add(name, values)

    def visit(step: Step, name: str, values: NDArray[Any]) -> None:
        if step.label.kind not in ("bridge", "concat"):
            note(name, values)

    count = 0
    for count, batch in enumerate(_regrouped(_batches(calibration, network.inputs), network.inputs), 1):  # noqa: B007
        for port, array in zip(network.inputs, batch, strict=True):
            note(port.name, array)
        try:
            each_result(programs, caller, batch, visit)
        except InvalidProblem as error:
            raise InvalidProblem(f"calibration: {error}") from None
    if not count:
        raise InvalidProblem("calibration holds no batches; it needs at least one, and some hundred samples are usual")
    return types._replace(ranges=tuple((name, *each.span(types.dtype)) for name, each in histograms.items()))
