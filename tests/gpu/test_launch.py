"""A warm launch moves its tensor maps to other arrays, by either of its two ways."""

import pytest
import torch

import convsmith as cs
from convsmith.ops import prepared
from convsmith.runtime import launch

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("trusts", [True, False])
@pytest.mark.parametrize("side", [6, 120])
def test_tensor_maps_follow_the_arrays(trusts, side, monkeypatch):
    verdicts, real = [], launch._is_plain
    monkeypatch.setattr(prepared, "table", {})
    monkeypatch.setattr(launch, "_is_plain", lambda *given: verdicts.append(real(*given)) or (trusts and verdicts[-1]))
    pool = torch.randint(-2, 3, (1 << 24,), device="cuda").half()
    for start in (0, 8, 4088, (1 << 23) + 24):
        x = pool[start:][: 64 * side * side].view(1, side, side, 64).permute(0, 3, 1, 2)
        w = pool[start + 64 :][: 64 * 9 * 64].view(64, 3, 3, 64).permute(0, 3, 1, 2)
        with cs.options(family="wgmma"):
            assert torch.equal(cs.conv2d(x, w, padding=1).double(), torch.conv2d(x.double(), w.double(), padding=1))
    assert len(verdicts) >= 2
    assert all(verdicts), "this driver's maps are not plain: launches are right, but slower"
