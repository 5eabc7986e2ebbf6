"""The host side of tile.cuh, softmax.cuh and store.cuh: what every attention launch has."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from convsmith.kernels.codegen.conv_config import MAX_GRID_X
from convsmith.kernels.codegen.source import Constants
from convsmith.kernels.elementwise import indexing
from convsmith.kernels.elementwise.indexing import Dimension
from convsmith.program import parameters as fields
from convsmith.program.parameters import Field
from convsmith.program.program import Program
from convsmith.spec.attention import RESULT, AttentionProblem, max_width
from convsmith.spec.sizes import ceil_div, gcd, largest, round_up, smallest, typical
from convsmith.spec.substitution import at_typical_sizes
from convsmith.spec.target import Target
from convsmith.spec.tensor import WIDEST_ACCESS_BYTES, TensorSpec

FRAGMENT_ROWS, PADDING_BYTES = 16, 16
_LINE_BYTES = 128
_LARGEST_FOLDED_SCALE = 2**20
_EDGE_KEYS = 32  # if the keys end this near the end of a tile, only so many columns are tested


class Tile(NamedTuple):
    queries: int
    keys: int
    values: int

    def count(self, problem: AttentionProblem) -> int:
        return problem.heads * ceil_div(problem.queries, self.queries) * ceil_div(problem.value_width, self.values)

    def mean_key_tiles(self, problem: AttentionProblem) -> float:
        """A causal tile skips the keys after its last query."""
        if not problem.causal:
            return ceil_div(problem.keys, self.keys)
        query_tiles = ceil_div(problem.queries, self.queries)
        sampled = range(0, query_tiles, ceil_div(query_tiles, 64))
        seen = [min(problem.keys, problem.queries, (index + 1) * self.queries) for index in sampled]
        return sum(ceil_div(keys, self.keys) for keys in seen) / len(seen)

    def is_one_key_tile(self, problem: AttentionProblem) -> bool:
        return 0 < largest(problem.keys) <= self.keys

    def staging_pitch(self, problem: AttentionProblem) -> int:
        return min(self.values * problem.result.dtype.size_bytes, _LINE_BYTES) + PADDING_BYTES

    def why_unsupported(self, problem: AttentionProblem) -> str | None:
        return "there are too many tiles to count in 32 bits" if self.count(problem) > MAX_GRID_X // 2 else None


def why_unsupported(problem: AttentionProblem) -> str | None:
    limit = max_width(problem.query.dtype)
    return f"the width is {problem.width}; the limit is {limit}" if problem.width > limit else None


def even_sizes(total: int, limits: Iterable[int], unit: int) -> list[int]:
    """For each limit, the least multiple of the unit that covers the total in as few tiles as the limit would."""
    total = max(total, 1)
    return list(dict.fromkeys(round_up(ceil_div(total, ceil_div(total, limit)), unit) for limit in limits))


def vector(tensor: TensorSpec) -> int:
    """How many elements of a row one access can move."""
    longest = gcd(tensor.shape[-1], WIDEST_ACCESS_BYTES // tensor.dtype.size_bytes)
    return tensor.canonical().vector_width(len(tensor.shape) - 1, longest)


def mask_registers(problem: AttentionProblem) -> int:
    """For its addresses, and its loads in flight."""
    return 24 if problem.mask else 0


def folds_scale(problem: AttentionProblem) -> bool:
    is_usual = 1 / _LARGEST_FOLDED_SCALE < problem.scale < _LARGEST_FOLDED_SCALE
    return is_usual and problem.mask is None and problem.query.dtype.size_bytes == 2


def _grouped_heads(problem: AttentionProblem, target: Target) -> int:
    """The most heads that divide the rest evenly, and whose keys and values fill no more than half of L2."""
    heads = typical(problem.heads)
    head_bytes = typical(problem.key.distinct_bytes + problem.value.distinct_bytes) // heads + 1
    most = max(min(target.l2_bytes // 2 // head_bytes, heads, 4 * target.sm_count), 1)
    return problem.heads if most == heads else next(n for n in range(most, 0, -1) if gcd(problem.heads) % n == 0)


def program(
    family: str,
    config: Any,
    problem: AttentionProblem,
    target: Target,
    tile: Tile,
    *,
    constants: Constants,
    parameters: Mapping[str, Field],
    coordinates: Sequence[Sequence[int]] = (),
    **rest: Any,
) -> Program:
    """Each of the `coordinates` has a step for each leading axis. The kernel computes it like an array's offset."""
    element, mask, leading = problem.query.dtype, problem.mask, problem.query.shape[:-2]
    strides = [*(tensor.canonical().strides for tensor in problem.tensors), *((*each, 0, 0) for each in coordinates)]
    last_keys, folds = smallest((problem.keys - 1) % tile.keys) + 1, folds_scale(problem)
    valid_keys = max(count for count in (0, tile.keys - _EDGE_KEYS, tile.keys) if count <= last_keys)
    scale = problem.scale * (math.log2(math.e) if folds else 1)
    launch = indexing.launch(
        family,
        config,
        problem.tensors,
        element.compute_type,
        target,
        name=f"{family}_attention_{element.cuda_name}_{tile.queries}x{tile.keys}",
        walked=indexing.dimensions(leading, strides, range(len(leading)), RESULT),
        tile=[Dimension(2, tuple(each[axis] for each in strides)) for axis in (-1, -2)],
        counts={"tiles": tile.count(problem)},
        types={
            "Element": element.cuda_name,
            "Result": problem.result.dtype.cuda_name,
            "Mask": mask.dtype.cuda_name if mask else "void",
        },
        constants={
            "WIDTH": problem.width,
            "VALUE_WIDTH": problem.value_width,
            "TILE_QUERIES": tile.queries,
            "TILE_KEYS": tile.keys,
            "TILE_VALUES": tile.values,
            "CAUSAL": problem.causal,
            "ONE_KEY_TILE": tile.is_one_key_tile(problem),
            "FOLDS_SCALE": folds,
            "VALID_KEYS": valid_keys,
            "MASK_VECTOR": min(vector(mask), 2) if mask else 1,
            "ZEROES_MASKED_ROWS": problem.zeroes_masked_rows,
            "RESULT_VECTOR": vector(problem.result),
            "STAGING_PITCH": tile.staging_pitch(problem),
            **constants,
        },
        parameters={
            "queries": fields.integer(problem.queries),
            "keys": fields.integer(problem.keys),
            "query_tiles": fields.divisor(ceil_div(problem.queries, tile.queries)),
            "grouped_heads": fields.divisor(_grouped_heads(problem, target)),
            "scale": fields.numbers([scale], element.compute_type),
            **parameters,
        },
        multiply_adds=round(
            tile.count(problem)
            * tile.mean_key_tiles(at_typical_sizes(problem))
            * tile.queries
            * tile.keys
            * (problem.width + tile.values)
        ),
        **rest,
    )
    return Program.of(problem, [launch])
