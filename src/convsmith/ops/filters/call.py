"""Carries an image filter from its recipe to its launches. As with convolutions, a warm call only looks them up."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from convsmith.errors import InvalidProblem
from convsmith.execute.executable import prepare
from convsmith.execute.report import Report, Timing, report
from convsmith.execute.route import Residence, Route, route
from convsmith.ops import call_cache
from convsmith.ops.arguments import checked_out
from convsmith.ops.filters.passes import RESULT, SOURCE, Outline, program_of
from convsmith.ops.filters.precision import arithmetic
from convsmith.ops.filters.recipe import Recipe, named_type
from convsmith.program.program import Program
from convsmith.runtime.arrays import library_of
from convsmith.runtime.arrays.library import Signature
from convsmith.runtime.overlap import share_elements
from convsmith.settings import current_options
from convsmith.spec.dtype import IMAGE_TYPES, DType, as_dtype
from convsmith.spec.tensor import TensorSpec

_TYPES = (*IMAGE_TYPES, DType.bool)


class _Arrays(NamedTuple):
    tensors: tuple[TensorSpec, ...]  # the input, the result, and the weights on a GPU
    result: TensorSpec  # as the caller sees it
    residence: Residence


class _Call:
    def __init__(self, recipe: Recipe, input: Any, output: Any, stream: int | None) -> None:
        self.library = library_of(input, "input")
        self.stream = self.library.current_stream(input) if stream is None else stream
        type_name = named_type(output)
        self.out = output if type_name is None else None
        named = {"input": input} | ({} if self.out is None else {"output": self.out})
        for index, (weights, window) in enumerate(zip(recipe.weights, recipe.windows, strict=True)):
            if window.on_gpu:
                named["weights" if len(recipe.windows) == 1 else ("column_weights", "row_weights")[index]] = weights

        self.held: list[Any] = []
        described = [library_of(array, name).describe(array, self.stream, self.held) for name, array in named.items()]
        self.signatures = tuple(signature for signature, _ in described)
        self.addresses = [address for _, address in described]
        self.arrays = _examine(tuple(named), self.signatures, type_name)
        source, result = self.arrays.tensors[: RESULT + 1]

        accumulator, self.scalars = _scalars(recipe, source.dtype, result.dtype)
        in_place = self.out is not None and self._writes_over_input(tuple(named))
        self.outline = Outline(
            tuple(recipe.windows),
            recipe.summed,
            recipe.truncates_between,
            accumulator,
            in_place,
            self.arrays.result.dtype is DType.bool,
        )

    def _writes_over_input(self, names: Sequence[str]) -> bool:
        tensors, addresses = self.arrays.tensors, self.addresses
        if self.arrays.residence.symbolic:
            return False
        for name, spec, address in list(zip(names, tensors, addresses, strict=True))[RESULT + 1 :]:
            if share_elements(addresses[RESULT], tensors[RESULT], address, spec):
                raise InvalidProblem(f"output ({tensors[RESULT]}) shares elements with {name} ({spec}); pass a copy")
        return share_elements(addresses[RESULT], tensors[RESULT], addresses[SOURCE], tensors[SOURCE])

    def program(self, way: Route) -> Program:
        if way.copies:
            return program_of(self.outline._replace(in_place=False), [t.compacted() for t in self.arrays.tensors])
        return program_of(self.outline, self.arrays.tensors)


@lru_cache(maxsize=256)
def _examine(names: Sequence[str], signatures: Sequence[Signature], type_name: str | None) -> _Arrays:
    infos, residence = call_cache.locate(names, signatures, _TYPES)
    source = infos.pop("input").spec
    result = TensorSpec.dense(source.shape, as_dtype(type_name or source.dtype, "output", _TYPES))
    if "output" in infos:
        result = checked_out(infos.pop("output"), result, None, "output")
    tensors = (source, result, *(info.spec for info in infos.values()))
    # SciPy filters truth values as the bytes that hold them.
    as_bytes = (replace(each, dtype=DType.uint8) if each.dtype is DType.bool else each for each in tensors)
    return _Arrays(tuple(tensor.canonical() for tensor in as_bytes), result, residence)


def _scalars(recipe: Recipe, source: DType, result: DType) -> tuple[DType, list[float]]:
    """The accumulator's type, and the call's scalars."""
    if (source, result) not in recipe.scalars:
        accumulator, nudge = arithmetic(recipe, source, result)
        known = [w.ravel() for w, window in zip(recipe.weights, recipe.windows, strict=True) if not window.on_gpu]
        recipe.scalars[source, result] = accumulator, np.concatenate([(recipe.cval, nudge, 1), *known]).tolist()
    return recipe.scalars[source, result]


def run_filter(recipe: Recipe, input: Any, output: Any) -> Any:
    options, chosen_stream = current_options()
    call = _Call(recipe, input, output, chosen_stream)
    key = (options, call.outline, call.arrays.result, *call.signatures)
    if (ready := call_cache.find(key)) is None:
        way = call_cache.route_to_run(options, call.arrays.residence)
        executable = prepare(call.program(way), call.arrays.tensors, way, options, call.scalars, call.stream)
        ready = call_cache.keep(
            key, executable, call.library, call.arrays.result, call.arrays.residence, way, call.arrays.tensors
        )
    return ready.launch(call.addresses, RESULT, call.out, call.scalars, call.stream, chosen_stream, call.held)


def report_filter(recipe: Recipe, timing: Timing) -> Report:
    options, _ = current_options()
    call = _Call(recipe, recipe.input, recipe.output, 0)
    way = route(options, call.arrays.residence, runs=timing is not Timing.NOTHING)
    program, result = call.program(way), str(call.arrays.result)
    subject = ", then ".join(map(str, dict.fromkeys(step.problem for step in program.steps))) or str(program.tensors[0])
    return report(program, way, options, subject=subject, result=result, notes=(), scalars=call.scalars, timing=timing)
