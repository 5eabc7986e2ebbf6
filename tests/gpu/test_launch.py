"""A warm launch moves its tensor maps to other arrays."""

import pytest
import torch

import convsmith as cs

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("side", [6, 120])
def test_tensor_maps_follow_the_arrays(side):
    pool = torch.randint(-2, 3, (1 << 24,), device="cuda").half()
    for start in (0, 8, 4088, (1 << 23) + 24):
        x = pool[start:][: 64 * side * side].view(1, side, side, 64).permute(0, 3, 1, 2)
        w = pool[start + 64 :][: 64 * 9 * 64].view(64, 3, 3, 64).permute(0, 3, 1, 2)
        with cs.options(family="wgmma"):
            assert torch.equal(cs.conv2d(x, w, padding=1).double(), torch.conv2d(x.double(), w.double(), padding=1))
