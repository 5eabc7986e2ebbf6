"""The tensor maps through which TMA loads queries, keys and values."""

from functools import lru_cache
from typing import NamedTuple

from convsmith.program.tensor_map import SWIZZLES_BYTES, TensorMap
from convsmith.spec.tensor import WIDEST_ACCESS_BYTES, TensorSpec

_HEAD_AXES = 2  # a map has four axes, and the other two are the tokens and the width


class Axes(NamedTuple):
    """An operand's axes as a tensor map has them: the width first, and then the others by their strides."""

    sizes_and_strides: list[tuple[int, int]]
    token_axis: int
    head_steps: list[
        list[int]
    ]  # for each of the map's axes of heads, its step along each of the operand's leading axes

    def map(self, buffer: int, rows: int, columns: int) -> TensorMap:
        box = [row_bytes(columns) // 2, *(rows if axis == self.token_axis else 1 for axis in (1, 2, 3))]
        return TensorMap.of(buffer, 2, self.sizes_and_strides, box)


def row_bytes(columns: int) -> int:
    """Of a box. TMA fills what lies past the width with zeros."""
    return next((size for size in SWIZZLES_BYTES if size >= 2 * columns), max(SWIZZLES_BYTES))


@lru_cache(maxsize=64)
def axes_of(tensor: TensorSpec) -> Axes | str:
    """Or why TMA cannot load the operand. Adjacent leading axes are merged, and broadcast ones are left out."""
    *leading, tokens, width = zip(tensor.shape, tensor.canonical().strides, strict=True)
    if width[1] != 1 or tensor.alignment_bytes < WIDEST_ACCESS_BYTES:
        return "does not have contiguous rows that start on a 16-byte boundary"
    heads, steps = list[tuple[int, int]](), list[list[int]]()
    for axis, (size, stride) in sorted(enumerate(leading), key=lambda each: each[1][1]):
        if not stride:
            continue
        if not heads or stride != heads[-1][0] * heads[-1][1]:
            heads.append((1, stride))
            steps.append([0] * len(leading))
        steps[-1][axis] = heads[-1][0]
        heads[-1] = (heads[-1][0] * size, heads[-1][1])
    if len(heads) > _HEAD_AXES:
        return f"has {len(heads)} leading axes that cannot be merged; a tensor map has room for {_HEAD_AXES}"
    inside = sum(stride < tokens[1] for _, stride in heads)
    steps += [[0] * len(leading)] * (_HEAD_AXES - len(heads))
    axes = Axes([width, *heads[:inside], tokens, *heads[inside:]], 1 + inside, steps)
    reason = axes.map(0, 16, 16).why_unsupported()
    return f"has strides that TMA cannot follow: {reason}" if reason else axes
