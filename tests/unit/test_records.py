"""The one checker of our JSON files."""

from typing import Literal, NamedTuple

import pytest

from convsmith.runtime.records import decoded, encoded
from convsmith.spec.dtype import DType
from convsmith.spec.tensor import TensorSpec


class Entry(NamedTuple):
    tensors: tuple[TensorSpec | None, ...]
    pair: tuple[int, str]
    times: dict[str, float]
    effort: Literal["quick", "full"] | None = None


ENTRY = Entry((TensorSpec.dense([2, 3], DType.int8), None), (1, "a"), {"x": 2.5})


def test_a_record_comes_back_as_it_was_and_further_entries_are_ignored():
    assert decoded(Entry, encoded(ENTRY) | {"later": 1}) == ENTRY


@pytest.mark.parametrize(
    "change",
    [
        {"pair": [1]},
        {"pair": ["1", "a"]},
        {"tensors": "ab"},
        {"tensors": [{"shape": [1]}]},
        {"tensors": [{"shape": [1], "strides": [1], "dtype": "object"}]},
        {"times": {"x": None}},
        {"effort": "some"},
        {"effort": []},
    ],
    ids=str,
)
def test_what_does_not_fit_is_refused(change):
    with pytest.raises((TypeError, ValueError)):
        decoded(Entry, encoded(ENTRY) | change)
