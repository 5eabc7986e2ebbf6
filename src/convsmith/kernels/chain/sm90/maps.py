"""The tensor maps of a chain's matrices. A row is one filter of a weight, or one pixel."""

from convsmith.kernels.chain.layers import Layers
from convsmith.kernels.chain.sm90.config import row_bytes
from convsmith.program import parameters as fields
from convsmith.program.parameters import Field
from convsmith.program.tensor_map import TensorMap
from convsmith.spec.tensor import TensorSpec


def pixel_map(layers: Layers, buffer: int, tensor: TensorSpec, rows: int, columns: int) -> Field:
    """Maps an array for a BoxedStage of this shape. `layers_of` has put all the pixels along the width."""
    size, axes = layers.element_bytes, [(tensor.shape[1], 1), (tensor.shape[3], tensor.strides[3])]
    return fields.mapped(TensorMap.of(buffer, size, axes, [row_bytes(layers, columns) // size, rows]))


def filter_map(layers: Layers, buffer: int, weight: TensorSpec, rows: int, columns: int) -> Field:
    """Maps a weight for a FilterStage of this shape. A filter's taps must follow each other without gaps."""
    size, filters, pitch = layers.element_bytes, weight.shape[0], weight.strides[0]
    if size == 2:
        axes, box = [(filters, pitch)], [rows]
    else:
        axes, box = [(2, pitch), (2, 2 * pitch), (filters // 4, 4 * pitch)], [2, 1, rows // 4]
    terms = weight.size // filters
    return fields.mapped(TensorMap.of(buffer, size, [(terms, 1), *axes], [row_bytes(layers, columns) // size, *box]))
