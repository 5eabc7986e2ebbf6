"""Small modules that between them use open sizes in every way that we know of, with the ranges to build them for."""

import random
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional as f

from convsmith import Dim
from convsmith.bench.networks import enliven
from tests.networks import Detector, Function, UNet, block

BATCH, SIDE = Dim("batch", max=3), Dim("side", min=16, max=48, step=8)
HEIGHT, WIDTH, LENGTH = Dim("height", min=9, max=14), Dim("width", min=10, max=20), Dim("length", min=20, max=70)
IMAGES, FEATURES = (BATCH, 3, HEIGHT, WIDTH), (2, 16, HEIGHT, WIDTH)


class Case(NamedTuple):
    make: Any
    shape: tuple

    def module(self):
        torch.manual_seed(0)
        return enliven(self.make(), torch.randn(self.sizes("max"))).requires_grad_(False)

    def sizes(self, pick):
        """`pick` is "min", "max" or a seed."""
        chance = random.Random(pick)
        dims = dict.fromkeys(size for size in self.shape if isinstance(size, Dim))
        values = {
            d: getattr(d, pick) if isinstance(pick, str) else chance.randrange(d.min, d.max + 1, d.step) for d in dims
        }
        return tuple(values.get(size, size) for size in self.shape)


def residual(x, stem, first, second, shortcut, head):
    x = f.max_pool2d(stem(x), 3, 2, 1)
    return head(f.adaptive_avg_pool2d((second(first(x)) + shortcut(x)).relu(), 1).flatten(1))


def inverted(x, expand, depthwise, squeeze, excite, project):
    y = depthwise(expand(x))
    return x + project(y * excite(squeeze(y.mean((2, 3), keepdim=True)).relu()).sigmoid())


def vocoder(x, first, up, dilated, last):
    y = up(f.leaky_relu(first(x.transpose(1, 2)), 0.1))
    return last(y + dilated(f.leaky_relu(y, 0.1))).tanh().squeeze(1)


def transformer(x, embedding, layer):
    return layer(x + embedding.weight[: x.shape[1]])


def causal(x, projection):
    q, k, v = projection(x).unflatten(2, (3, 2, 32)).permute(2, 0, 3, 1, 4)
    return f.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def pools(x):
    return (
        f.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        f.avg_pool2d(x, 2, ceil_mode=True),
        f.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        f.adaptive_avg_pool2d(x, (3, 4)),
        f.adaptive_max_pool2d(x, 2),
    )


def resizing(x):
    return (
        f.interpolate(x, scale_factor=1.5),
        f.interpolate(x, scale_factor=2, mode="bilinear"),
        f.interpolate(x[:, :, 1:, 3:], size=x.shape[2:], mode="nearest-exact"),
        f.interpolate(x, size=(7, 23), mode="bicubic", align_corners=True),
        f.interpolate(x, size=(6, 5), mode="bilinear", antialias=True),
    )


def borders(x):
    padded = [f.pad(x, (2, 1, 0, 3), mode) for mode in ("constant", "reflect", "replicate", "circular")]
    return (
        *padded,
        f.pad(x, (0, -x.shape[3] % 4, 0, 0)),
        x[..., 1:-2:2, -3:].flip(2),
        x[:, :, -1],
        x[..., :13],
        x.argmax(3),
    )


def arithmetic(x):
    n, _, h, w = x.shape
    ramp = torch.arange(w, dtype=x.dtype, device=x.device) / w
    return x / (h * w), x.var((2, 3)), x + ramp, torch.cat([x.new_ones(n, 3, 1, w), x], 2).softmax(2), x * w**-0.5


def conv(*arguments, **keywords):
    return nn.Conv2d(*arguments, **keywords)


CASES = {
    "residual": Case(
        lambda: Function(
            residual, block(3, 32, 7, 2), block(32, 64, 3, 2), block(64, 64, 3), block(32, 64, 1, 2), nn.Linear(64, 8)
        ),
        (BATCH, 3, Dim("side", min=24, max=45), Dim("side", min=24, max=45)),
    ),
    "inverted": Case(
        lambda: Function(
            inverted, block(16, 64), block(64, 64, 5, groups=64), conv(64, 16, 1), conv(16, 64, 1), conv(64, 16, 1)
        ),
        FEATURES,
    ),
    "norms": Case(
        lambda: Function(
            lambda x, a, norm, b, last: last(b(f.interpolate(f.silu(norm(a(x))), scale_factor=2)).permute(0, 2, 3, 1)),
            *(conv(16, 64, 3, padding=1), nn.GroupNorm(8, 64), conv(64, 32, 3, padding=1), nn.LayerNorm(32)),
        ),
        FEATURES,
    ),
    "vocoder": Case(
        lambda: Function(
            vocoder,
            nn.Conv1d(16, 64, 7, padding=3),
            nn.ConvTranspose1d(64, 32, 8, 4, 2),
            nn.Conv1d(32, 32, 3, dilation=3, padding=3),
            nn.Conv1d(32, 1, 7, padding=3),
        ),
        (BATCH, LENGTH, 16),
    ),
    "volume": Case(
        lambda: Function(
            lambda x, a, b: b(f.max_pool3d(a(x).relu(), 2)),
            nn.Conv3d(2, 16, 3, padding=1),
            nn.Conv3d(16, 16, 3, padding=1),
        ),
        (1, 2, Dim("depth", min=4, max=7), 6, HEIGHT),
    ),
    "transformer": Case(
        lambda: Function(transformer, nn.Embedding(70, 64), nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)),
        (BATCH, LENGTH, 64),
    ),
    "causal": Case(lambda: Function(causal, nn.Linear(64, 192)), (2, LENGTH, 64)),
    "unet": Case(lambda: UNet((16, 32)), IMAGES),
    "detector": Case(Detector, (BATCH, 3, SIDE, SIDE)),
    **{
        each.__name__: Case(lambda each=each: Function(each), IMAGES) for each in (pools, resizing, borders, arithmetic)
    },
}
