"""Checks the weights that a caller gives to an engine, and finds where their packed forms can be overwritten."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.errors import InvalidProblem, Unsupported
from convsmith.graph.model import Model
from convsmith.program.address import Address
from convsmith.program.launch import KernelSpec
from convsmith.program.program import Constant, Program
from convsmith.spec.dtype import DType

Weights = Mapping[str, NDArray[Any]]


def with_weights(model: Model, weights: Weights) -> Model:
    """A copy of the model. Each weight is converted to the type of the one that it replaces."""
    known, constants, givers = model.named_weights(), dict(model.constants), dict[str, str]()
    for name, data in weights.items():
        if (weight := known.get(name)) is None:
            near = get_close_matches(name, known, 3, 0)
            advice = f"the nearest are {near}" if near else "only those of ONNX models and modules have names"
            raise InvalidProblem(f"the model has no weight named {name!r}; {advice}")
        if data.shape != weight.shape:
            raise InvalidProblem(f"the weight {name!r} has shape {data.shape}, but the model's has {weight.shape}")
        if not weight.constant:
            continue
        old = constants[weight.constant]
        if data.dtype != old.dtype and any(DType[each.dtype.name].is_integer for each in (data, old)):
            raise InvalidProblem(f"the weight {name!r} has type {data.dtype}, but the model's has {old.dtype}")
        data, first = data.astype(old.dtype, copy=False), givers.setdefault(weight.constant, name)
        if not weight.why_fixed and first == name:
            constants[weight.constant] = data
        elif not np.array_equal(data, np.broadcast_to(old, data.shape), equal_nan=True):
            if weight.why_fixed:
                raise Unsupported(f"the weight {name!r} cannot change, since {weight.why_fixed}; compile it again")
            raise InvalidProblem(f"the weights {first!r} and {name!r} are one in the model, but differ here")
    return replace(model, constants=constants)


def _without_addresses(launch: KernelSpec, program: Program) -> tuple[Any, ...]:
    block = launch.parameters.with_scalars(program.scalars)
    maps = [(offset, replace(recipe, address=Address(0))) for offset, recipe in block.tensor_maps]
    geometry = (launch.grid, launch.threads, launch.shared_bytes, launch.cluster)
    return launch.source, geometry, block.image, block.patches, [offset for offset, _ in block.pointers], maps


def _addresses(program: Program) -> Iterator[Address]:
    for launch in program.launches:
        yield from (address for _, address in launch.parameters.pointers)
        yield from (recipe.address for _, recipe in launch.parameters.tensor_maps)


def successors(old: Program, new: Program) -> set[tuple[int, Constant]] | None:
    """The index of each old constant, with what the new program reads in its place; None if anything else differs.

    An index comes twice where two weights were equal, and so shared their memory, and are equal no longer.
    """
    forms = [[_without_addresses(launch, each) for launch in each.launches] for each in (old, new)]
    if forms[0] != forms[1] or old.tensors != new.tensors:
        return None
    first, pairs = old.workspace_buffer + 1, set()
    for was, now in zip(_addresses(old), _addresses(new), strict=True):
        if min(was.buffer, now.buffer) < first:
            if was != now:
                return None
            continue
        index, constant = was.buffer - first, new.constants[now.buffer - first]
        if was.offset_bytes != now.offset_bytes or old.constants[index].size_bytes != constant.size_bytes:
            return None
        pairs.add((index, constant))
    return pairs
