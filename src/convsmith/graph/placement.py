"""Where a value lies, once layouts are chosen: in which buffer, and with which strides."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from convsmith.graph.ir import Home, Node, Value, behind_views, undoing
from convsmith.graph.views import Strided, View, order_of
from convsmith.spec.sizes import gcd
from convsmith.spec.tensor import TensorSpec, channels_last


class Place(NamedTuple):
    buffer: Value
    offset_bytes: int
    spec: TensorSpec


def try_place(value: Value, then: Sequence[View] = ()) -> Place | None:
    """Of the value, or of these views of it. None if a reshape on the way is no view."""
    views = list[View | Strided](reversed(then))
    while True:
        if value.home:
            views += reversed(value.home.views)
            value = value.home.owner
        elif value.producer and isinstance(value.producer.op, View):
            views.append(value.producer.op)
            value = value.producer.inputs[0]
        else:
            break
    offset, shape, strides = 0, value.shape, value.strides or ()
    for view in reversed(views):
        if (moved := view.move(shape, strides)) is None:
            return None
        offset, shape, strides = offset + moved[0] * value.dtype.size_bytes, view.shape_from(shape), moved[1]
    return Place(value, offset, TensorSpec(shape, strides, value.dtype, gcd(offset, value.alignment_bytes)))


def place_of(value: Value, then: Sequence[View] = ()) -> Place:
    if (place := try_place(value, then)) is None:
        raise AssertionError(f"{value.name} is a reshape that the layouts left without a bridge")
    return place


def rehouse(
    value: Value, owner: Value, views: tuple[View | Strided, ...], users: dict[Value, set[Node | None]]
) -> Value | None:
    """Store a value as these views of the `owner`, if all its own views survive that.

    Returns the value that was moved, which is the one behind any reshapes and transposes.
    """
    chain = behind_views(value)
    source = chain[-1]
    if source.home or source.producer is None or isinstance(source.producer.op, View):
        return None
    source.home = Home(owner, (*views, *undoing(chain)))
    if all(map(try_place, _with_its_views(source, users))):
        return source
    source.home = None
    return None


def _with_its_views(value: Value, users: dict[Value, set[Node | None]]) -> Iterator[Value]:
    waiting = [value]
    while waiting:
        yield (value := waiting.pop())
        waiting += (user.result for user in users[value] if user and isinstance(user.op, View))


def has_contiguous_rows(spec: TensorSpec) -> bool:
    return spec.strides[-1] == 1 or spec.shape[-1] == 1


def layout_name(spec: TensorSpec) -> str:
    """Such as "float16 NHWC"."""
    order = [axis for axis in order_of(spec.strides) if spec.shape[axis] != 1]
    letters = {4: "NCHW", 5: "NCDHW"}.get(len(spec.shape), "")
    for axes in (range(len(letters)), channels_last(len(letters))) if letters else ():
        if order == [axis for axis in axes if axis in order]:
            return f"{spec.dtype} {''.join(letters[axis] for axis in axes)}"
    return str(spec.dtype) if order == sorted(order) else f"{spec.dtype} in axis order {tuple(order)}"
