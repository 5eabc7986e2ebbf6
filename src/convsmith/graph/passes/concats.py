"""Has the parts of a concat written in place, so that it copies nothing."""

from collections.abc import Iterator
from itertools import accumulate

from convsmith.graph.ir import Concat, Graph, Node, Value
from convsmith.graph.passes.merging import Users
from convsmith.graph.placement import Place, place_of, rehouse
from convsmith.graph.views import Slice, Strided, order_of
from convsmith.spec.tensor import TensorSpec

_MAX_NESTING = 8  # of buffers in buffers, since finding where a value lies walks through them all


def parts_of(node: Node, op: Concat) -> Iterator[tuple[Value, Slice]]:
    ends = accumulate(value.shape[op.axis] for value in node.inputs)
    for value, end in zip(node.inputs, ends, strict=True):
        yield value, Slice(op.axis, end - value.shape[op.axis], value.shape[op.axis])


def rejoin_splits(graph: Graph) -> None:
    """Neighbouring parts that are all the pieces of one split become that value again."""
    for node in graph.nodes:
        if isinstance(node.op, Concat):
            joined: list[Value] = []
            first, whole, reached = 0, None, 0
            for value in node.inputs:
                joined.append(value)
                cut = value.producer
                if not (cut and isinstance(cut.op, Slice) and cut.op.axis == node.op.axis and cut.op.step == 1):
                    whole = None
                    continue
                if cut.op.start == 0:
                    first, whole, reached = len(joined) - 1, cut.inputs[0], 0
                whole = whole if whole is cut.inputs[0] and cut.op.start == reached else None
                if whole and (reached := cut.op.stop) == whole.shape[node.op.axis]:
                    joined[first:], whole = [whole], None
            node.inputs = joined
    graph.prune()


def place_concats(graph: Graph) -> None:
    """The last go first, so that where each concat extends the one before, as in DenseNet, all share one buffer."""
    users = graph.users()
    for node in reversed(graph.nodes):
        if isinstance(node.op, Concat):
            _join_parts(node, node.op, users)
            for value, part in parts_of(node, node.op):
                before = place_of(value).spec
                alike = before.dtype is place_of(node.result).spec.dtype
                moved = rehouse(value, *_within_its_owner(node.result, part), users) if alike else None
                if moved and not _is_as_good(place_of(value).spec, before):
                    moved.home = None


def _within_its_owner(whole: Value, part: Slice) -> tuple[Value, tuple[Slice | Strided, ...]]:
    """A part of a part is one part of the outer concat, however deeply they nest."""
    home = whole.home
    if home and len(home.views) == 1 and isinstance(outer := home.views[0], Slice) and outer.axis == part.axis:
        return home.owner, (Slice(part.axis, outer.start + part.start * outer.step, part.count, outer.step),)
    owner = whole
    for _ in range(_MAX_NESTING):
        if owner.home is None:
            return whole, (part,)
        owner = owner.home.owner
    buffer, offset_bytes, spec = place_of(whole)
    return buffer, (Strided(spec.shape, offset_bytes // spec.dtype.size_bytes, spec.strides), part)


def same_place(a: Place, b: Place) -> bool:
    return (a.buffer, a.offset_bytes, a.spec.canonical()) == (b.buffer, b.offset_bytes, b.spec.canonical())


def _join_parts(node: Node, op: Concat, users: Users) -> None:
    """If a later concat already holds all the parts side by side, the result is that stretch of it."""
    home = node.inputs[0].home
    if home and len(home.views) == 1 and isinstance(first := home.views[0], Slice) and first.axis == op.axis:
        stretch = Slice(op.axis, first.start, node.result.shape[op.axis])
        if all(same_place(place_of(v), place_of(home.owner, (stretch, part))) for v, part in parts_of(node, op)):
            rehouse(node.result, home.owner, (stretch,), users)


def _is_as_good(new: TensorSpec, old: TensorSpec) -> bool:
    """Whether its contiguous axis, and the width of an access along that, stay."""
    axes = [axis for axis in order_of(old.strides) if old.shape[axis] != 1]
    if not axes:
        return True
    inner, (new, old) = axes[-1], (new.canonical(), old.canonical())
    wide = new.vector_width(inner, new.shape[inner]) >= old.vector_width(inner, old.shape[inner])
    return wide and new.strides[inner] == old.strides[inner]
