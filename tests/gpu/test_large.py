"""Sizes at which other tools fail or slow down. These need about 20 GB of GPU memory."""

import pytest
import torch

import convsmith as cs
from convsmith import ndimage
from tests.places import GPUS, on

pytestmark = pytest.mark.gpu
LAYOUTS = pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last], ids=["NCHW", "NHWC"])


@pytest.fixture(autouse=True)
def _free_memory():
    yield
    torch.cuda.empty_cache()


def ones(*shape, order, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="cuda", memory_format=order).fill_(1)


def device_us(call):
    """The best of several runs, as other tests may share the GPU."""
    call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(12)]
    for event in events:
        call()
        event.record()
    torch.cuda.synchronize()
    return 1e3 * min(map(torch.cuda.Event.elapsed_time, events, events[1:]))


@LAYOUTS
def test_over_2_to_the_31_elements_in_one_image(order):
    x, w = ones(1, 514, 2048, 2048, order=order), ones(1, 514, 3, 3, order=order)
    expected = torch.full((2048, 2048), 4624, dtype=torch.float16, device="cuda")
    expected[[0, -1]] = expected[:, [0, -1]] = 3084
    expected[::2047, ::2047] = 2056
    assert (cs.conv2d(x, w, padding=1)[0, 0] == expected).all()
    x[0, -1, -1, -1] = 101  # the last element of all
    assert cs.conv2d(x, w, padding=1)[0, 0, -1, -1] == 2156


@LAYOUTS
@on(GPUS[1:])
def test_no_cliff_at_2_to_the_31(place, order):
    x, w = (ones(*shape, order=order, dtype=torch.bfloat16) for shape in ((64, 128, 513, 513), (128, 128, 3, 3)))
    with place.options():
        assert (cs.conv2d(x, w, stride=2) == 1152).all()
        below, above = (device_us(lambda batch=batch: cs.conv2d(x[:batch], w, stride=2)) for batch in (63, 64))
    print(f"batch 64 takes {above / below:.3f} times batch 63's {below:.0f} us")
    assert above < 1.1 * below * 64 / 63


@pytest.mark.parametrize(
    ("family", "channels", "groups", "order"),
    [
        ("depthwise", 32, 32, torch.channels_last),
        ("stem", 32, 2, torch.channels_last),
        ("filter", 32, 32, torch.contiguous_format),
    ],
)
def test_patches_past_2_to_the_31(family, channels, groups, order):
    x = ones(1, channels, 8200, 8200, order=order)
    x[..., -40:, -40:] = torch.randint(-2, 3, (channels, 40, 40), device="cuda")
    w = torch.randint(-2, 3, (channels, channels // groups, 3, 3), device="cuda").half()
    with cs.options(family=family):
        y = cs.conv2d(x, w, groups=groups)
    assert (y[..., -48:, -48:] == torch.conv2d(x[..., -50:, -50:].float(), w.float(), groups=groups)).all()
    assert (y[0, :, :-48] == w.sum((1, 2, 3))[:, None, None]).all()


def test_a_signal_of_over_2_to_the_31_samples():
    x = torch.ones(2**31 + 1001, dtype=torch.uint8, device="cuda")
    x[-2] = 5
    y = ndimage.correlate1d(x, [1, 2, 1])
    assert y[-4:].tolist() == [4, 8, 12, 8]
    assert (y[:-4] == 4).all()


def test_groups_have_no_cliff_in_either_layout():
    expected = torch.full((7, 7), 576, device="cuda")
    expected[0] = expected[:, 0] = 384
    expected[0, 0] = 256
    times = []
    for order in (torch.contiguous_format, torch.channels_last):
        x, w = ones(100, 2048, 14, 14, order=order), ones(2048, 64, 3, 3, order=order)
        assert (cs.conv2d(x, w, None, 2, 1, 1, 32) == expected).all()
        times.append(device_us(lambda x=x, w=w: cs.conv2d(x, w, None, 2, 1, 1, 32)))
    print(f"NCHW takes {times[0]:.0f} us, and NHWC {times[1]:.0f}")
    assert max(times) < 4 * min(times)  # a relayout reads and writes the input once more


@pytest.mark.parametrize(("family", "groups"), [("wgmma", 1), ("mma", 1), ("simt", 1), ("stem", 2), ("depthwise", 32)])
def test_gradients_past_2_to_the_31(family, groups):
    """All that is not zero lies at the far end."""
    x, g = (ones(1, 32, side, side, order=torch.channels_last).zero_() for side in (8201, 4100))
    x[..., -41:, -41:], g[..., -20:, -20:] = (torch.randint(-2, 3, (32, n, n), device="cuda") for n in (41, 20))
    w = torch.randint(-2, 3, (32, 32 // groups, 3, 3), device="cuda").half()
    near = [t.double().cpu().requires_grad_() for t in (x[..., -41:, -41:], w)]
    dx, dw = torch.autograd.grad(torch.conv2d(*near, None, 2, 0, 1, groups), near, g[..., -20:, -20:].double().cpu())
    with cs.options(family=family):
        assert (cs.conv2d_weight(x, w.shape, g, 2, groups=groups).cpu() == dw).all()
        cs.conv2d_input(x.shape, w, g, 2, groups=groups, out=x.fill_(7))
    assert (x[..., -41:, -41:].cpu() == dx).all()
    x[..., -41:, -41:] = 0
    assert not x.any()


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last_3d], ids=["NCDHW", "NDHWC"])
@pytest.mark.parametrize("taps", [1, 3])
def test_a_long_clip_is_right_at_every_position(order, taps):
    """A case from PyTorch's tracker, and the same with a depth. Small whole numbers make the sums exact."""
    x = torch.empty(1, 16, 124, 1282, 722, dtype=torch.bfloat16, device="cuda", memory_format=order).random_(-1, 2)
    w = torch.randint(-1, 2, (16, 16, taps, 3, 3), device="cuda").bfloat16()
    y = cs.conv3d(x, w)
    for z in (0, 61, y.shape[2] - 1):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            wanted = torch.conv3d(x[:, :, z : z + taps].float(), w.float()).round()
        assert torch.equal(y[:, :, z : z + 1].float(), wanted)


def test_a_clip_of_over_2_to_the_31_elements():
    x = ones(1, 64, 40, 960, 960, order=torch.channels_last_3d)
    x[0, -1, -1, -1, -1] = 101
    y = cs.conv3d(x, ones(8, 64, 3, 3, 3, order=torch.channels_last_3d), padding=((2, 0), (0, 0), (0, 0)))
    assert y[0, 0, [0, 1, 2, -1, -1], -1, [-1, -1, -1, -2, -1]].tolist() == [576, 1152, 1728, 1728, 1828]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_qwen2_vls_patch_embedding(dtype):
    x, w = (torch.randint(-1, 2, (count, 3, 2, 14, 14), device="cuda").to(dtype) for count in (4096, 1280))
    wanted = x.flatten(1).double() @ w.flatten(1).double().T
    assert torch.equal(cs.conv3d(x, w, stride=(2, 14, 14)).flatten(1), wanted.to(dtype))
