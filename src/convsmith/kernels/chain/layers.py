"""Which layer of a problem has which role in a chain, and whether the kernel can take each in that role."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from convsmith.kernels.codegen import conv_config
from convsmith.kernels.core import warp_mma
from convsmith.kernels.elementwise.gathering import HALVES, Gathering, gathering_of
from convsmith.kernels.epilogue import epilogue
from convsmith.spec.conv import NO_AXIS, Axis, FpropProblem
from convsmith.spec.dtype import DType
from convsmith.spec.fused import FusedProblem, Prologue
from convsmith.spec.sizes import ceil_div
from convsmith.spec.tensor import TensorSpec

_MAX_STRIDE, _MAX_TAPS = 2, 7
_BYTES = {DType.int8, DType.uint8}


class Layers(NamedTuple):
    """Without a depthwise layer, they are restated on rows that are as long as possible."""

    expansion: FpropProblem | None
    depthwise: FpropProblem | None
    projection: FpropProblem | None
    first: FpropProblem
    last: FpropProblem
    hidden: int  # channels
    prologue: Prologue | None = None
    stores_hidden: bool = False
    lead: FpropProblem | None = None  # a dense layer ahead of the `first`, which is then an expansion

    @property
    def height(self) -> Axis:
        return (self.depthwise or self.last).height

    @property
    def width(self) -> Axis:
        return (self.depthwise or self.last).width

    @property
    def inner_depthwise(self) -> FpropProblem | None:
        """The depthwise layer, unless it is the last."""
        return self.depthwise if self.projection else None

    @property
    def projected_filters(self) -> int:
        """The filters that the chain family computes for its projection, padding included.

        An mma.sync tile has 8 filters. If the tiles come in fours, a lane stores 8 filters at a time; if their count is
        odd, only 2. So a count that is one short is padded, except after a depthwise layer, which needs the registers.
        """
        mmas = ceil_div(self.projection.k, 8) if self.projection else 0
        return 8 * (mmas + 1 if mmas % 4 == 3 and not self.depthwise else mmas)

    @property
    def residuals(self) -> list[int]:
        """The expansion's operands that vary by pixel."""
        return conv_config.pixel_operands(self.expansion) if self.expansion else []

    @property
    def hidden_vector(self) -> int:
        """The channels that one access can move, in both the stored hidden values and their residual."""
        arrays = (self.first.output, *(self.first.operands[index] for index in self.residuals))
        return min(array.vector_width(1, self.hidden) for array in arrays) if self.stores_hidden else 1

    @property
    def element_bytes(self) -> int:
        """All the layers' inputs and weights have this size."""
        return self.first.input.dtype.size_bytes

    @property
    def k_block(self) -> int:
        return warp_mma.k_block(self.first)

    def is_like_input(self, tensor: TensorSpec) -> bool:
        """Whether it has the input's type, or differs from that only in being signed or not."""
        return tensor.dtype is self.first.input.dtype or {tensor.dtype, self.first.input.dtype} == _BYTES

    @property
    def images(self) -> int:
        return self.first.input.shape[0]


def _role(layer: FpropProblem) -> str | None:
    if layer.transposed or layer.flip or layer.groups_along_channels:
        return None
    if layer.groups == 1 and not layer.padded and all(axis.taps == axis.stride == 1 for axis in layer.axes):
        return "pointwise"
    if layer.groups == 1 and layer.c > 1:
        return None if layer.has_depth or layer.folds_border else "dense"
    is_plain = all(axis.dilation == 1 and axis.stride <= _MAX_STRIDE and axis.taps <= _MAX_TAPS for axis in layer.axes)
    return "depthwise" if layer.c == layer.k == 1 and is_plain and not (layer.has_depth or layer.folds_border) else None


def _as_rows(first: FpropProblem, last: FpropProblem, by_image: bool) -> tuple[FpropProblem, FpropProblem]:
    """Pointwise layers on one row of all their pixels, or else on a row for each image, if those are evenly spaced."""
    ends, images = (first.input, first.output, *first.operands, last.output, *last.operands), first.input.shape[0]
    is_one_row = not by_image and all(tensor.pixel_stride is not None for tensor in ends)
    length = first.pixels if is_one_row else math.prod(first.input.shape[2:])
    if not is_one_row and any(tensor.flattened().shape[-1] != length for tensor in ends):
        return first, last

    def row(tensor: TensorSpec) -> TensorSpec:
        n, c = tensor.strides[:2]
        strides = (0, c, 0, tensor.pixel_stride or 0) if is_one_row else (n, c, 0, tensor.flattened().strides[-1])
        return replace(tensor, shape=(1 if is_one_row else images, tensor.shape[1], 1, length), strides=strides)

    def restated(layer: FpropProblem) -> FpropProblem:
        weight = replace(layer.weight, shape=(*layer.weight.shape[:2], 1, 1), strides=(*layer.weight.strides[:2], 0, 0))
        tensors = (row(layer.input), weight, row(layer.output), *map(row, layer.operands))
        return replace(layer.with_tensors(tensors), axes=(NO_AXIS, Axis(length, 1)))

    return restated(first), restated(last)


@lru_cache(maxsize=256)
def layers_of(problem: FusedProblem) -> Layers | str:
    """Or why the problem is no such chain."""
    if problem.history or problem.second_input or problem.pool:
        return "it takes one array as its input, and no pool"
    match [(_role(layer), layer) for layer in problem.layers]:
        case [("pointwise", only)] if problem.prologue:
            only, _ = _as_rows(only, only, any(map(epilogue.varies_by_pixel, problem.prologue_operands)))
            layers = Layers(None, None, only, only, only, only.c, problem.prologue)
        case _ if problem.prologue:
            return "it takes a prologue only before a pointwise layer"
        case [("pointwise", first), ("depthwise", middle), ("pointwise", last)]:
            layers = Layers(first, middle, last, first, last, middle.groups)
        case [("pointwise", first), ("depthwise", last)]:
            layers = Layers(first, last, None, first, last, last.groups)
        case [("depthwise", first), ("pointwise", last)]:
            layers = Layers(None, first, last, first, last, first.groups)
        case [("depthwise", only)]:
            layers = Layers(None, only, None, only, only, only.groups)
        case [("pointwise", first), ("pointwise", last)]:
            first, last = _as_rows(first, last, by_image=False)
            layers = Layers(first, None, last, first, last, first.k, stores_hidden=problem.stores_hidden)
        case [("dense", lead), ("pointwise", first), ("pointwise", last)]:
            first, last = _as_rows(first, last, by_image=False)
            layers = Layers(first, None, last, first, last, first.k, stores_hidden=problem.stores_hidden, lead=lead)
        case [("dense", lead), ("pointwise", only)] if not problem.stores_hidden:
            only, _ = _as_rows(only, only, by_image=False)
            layers = Layers(only, None, None, only, only, only.k, stores_hidden=True, lead=lead)
        case _:
            return "its layers must be pointwise, but for an undilated depthwise one, or for a dense one at the start"
    return _why_unsupported(problem, layers) or layers


def checked_layers(problem: FusedProblem) -> Layers:
    layers = layers_of(problem)
    assert isinstance(layers, Layers)
    return layers


def constant_tensors(problem: FusedProblem) -> Iterator[int]:
    yield from map(problem.weight_index, range(len(problem.layers)))
    for index, layer in enumerate(problem.earlier):
        operands = enumerate(layer.operands, problem.weight_index(index) + 1)
        yield from (at for at, operand in operands if not epilogue.varies_by_pixel(operand))


def _why_unsupported(problem: FusedProblem, layers: Layers) -> str | None:
    types = {tensor.dtype for layer in problem.layers for tensor in (layer.input, layer.weight)}
    if types <= _BYTES or types == {DType.float8_e4m3fn}:
        if layers.prologue or len({layer.weight.dtype for layer in problem.layers}) > 1:
            return "in 8 bits, it takes no prologue, and all the weights must have one type"
        if any(map(conv_config.has_fill, problem.layers)):
            return "it pads with zeros only, not with a zero point"
    elif len(types) > 1 or not types <= {*HALVES}:
        return "all its layers must take one type of 16-bit floats, or else 8 bits"
    if not all(layer.fixed_weight for layer in problem.layers) or (problem.earlier and not problem.fixed_operands):
        return "the weights, and the operands between the layers, must be constants"
    if problem.stores_hidden and layers.depthwise:
        return "it stores the hidden values only of two pointwise layers"
    inner = (*problem.earlier, problem.conv) if layers.lead and not layers.projection else problem.earlier
    suits = [layers.is_like_input(each) for layer in inner for each in layer.operands if epilogue.varies_by_pixel(each)]
    if suits and not (layers.stores_hidden and layers.residuals and suits == [True]):
        return "only hidden values that are stored may take a residual, and only one of their own type"
    if layers.first.has_depth:
        return "in three dimensions, the pixels must be evenly spaced"
    if any(map(conv_config.needs_wide_counts, problem.layers)):
        return "its counts have 32 bits"
    if isinstance(gathering := gathering_of(problem), Gathering):
        is_sum = (
            not (layers.projection or layers.lead)
            and gathering.span != "row"
            and list(gathering.arrays.values()) == ["slice_sums"]
        )
        return None if is_sum and not gathering.summands else "it gathers only the sum of a depthwise layer's results"
    return gathering
