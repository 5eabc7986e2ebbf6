"""An engine that reads a size back while it runs, on the launch path of a GPU."""

import numpy as np
import pytest

import convsmith as cs
from tests.everywhere.test_segments import SELECTION, rows_with
from tests.stand_in.arrays import captured, values_of


def test_segments_pass_arrays_on_the_gpu_and_refuse_a_capture(cupy, stream):
    engine = cs.compile(SELECTION)
    for count in (7, 0, 9, 70):
        x = rows_with(count)
        rows, total = engine(given := cupy.asarray(x))
        np.testing.assert_allclose(values_of(rows, stream), x[x.max(1) > 0] * [1, 2, 3], 1e-6)
        np.testing.assert_allclose(values_of(total, stream), x.sum(), 1e-5)
        np.testing.assert_array_equal(engine(x)[0], values_of(rows, stream))
    with pytest.raises(cs.InvalidProblem, match="reads a size back"), captured(stream):
        engine(given)
