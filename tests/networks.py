"""The networks that the tests compile, with seeded weights that keep every layer's values near one."""

import io
import sys
import warnings
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

from convsmith.bench.networks import enliven


def block(inputs, outputs, size=1, stride=1, groups=1, activation=nn.SiLU):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


class Function(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)
        self.eval()

    def forward(self, x):
        return self.function(x, *self.parts)


class UNet(nn.Module):
    def __init__(self, widths=(16, 32, 64)):
        super().__init__()

        def pair(inputs, outputs):
            return nn.Sequential(
                block(inputs, outputs, 3, activation=nn.ReLU),
                nn.Conv2d(outputs, outputs, 3, padding=1, padding_mode="reflect"),
                nn.GroupNorm(4, outputs),
                nn.LeakyReLU(0.1),
            )

        self.down = nn.ModuleList(pair(a, b) for a, b in zip((3, *widths), widths, strict=False))
        self.up = nn.ModuleList(pair(a + b, a) for a, b in pairwise(widths))
        self.head = nn.Conv2d(widths[0], 5, 1)

    def forward(self, x):
        skips = []
        for level in self.down:
            x = level(functional.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for level, skip in zip(self.up[::-1], skips[-2::-1], strict=True):
            x = functional.interpolate(x, size=skip.shape[2:], mode="bilinear", align_corners=skip is skips[0])
            x = level(torch.cat([skip, x], 1))
        return self.head(x)


class CrossStage(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        half = outputs // 2
        self.enter, self.leave = block(inputs, outputs), block(3 * half, outputs)
        self.inner = nn.Sequential(block(half, half, 3), block(half, half, 3))

    def forward(self, x):
        kept, fed = self.enter(x).chunk(2, 1)
        return self.leave(torch.cat([kept, fed, fed + self.inner(fed)], 1))


class Attention(nn.Module):
    def __init__(self, channels, heads=2):
        super().__init__()
        self.heads, self.mix = heads, block(channels, 2 * channels, activation=nn.Identity)
        self.position = block(channels, channels, 3, groups=channels, activation=nn.Identity)

    def forward(self, x):
        n, c, h, w = x.shape
        size = c // self.heads
        queries, keys, values = self.mix(x).view(n, self.heads, 2 * size, h * w).split([size // 2, size // 2, size], 2)
        weights = (queries.transpose(-2, -1) @ keys * (size // 2) ** -0.5).softmax(-1)
        return x + (values @ weights.transpose(-2, -1)).view(n, c, h, w) + self.position(values.reshape(n, c, h, w))


class Detector(nn.Module):
    """In the manner of YOLO: split stages, a pooling pyramid, attention, an upsampling neck, and boxes from bins."""

    BINS, CLASSES = 8, 5

    def __init__(self, width=16):
        super().__init__()
        self.fine = nn.Sequential(
            block(3, width, 3, 2), block(width, 2 * width, 3, 2), CrossStage(2 * width, 2 * width)
        )
        self.coarse = nn.Sequential(block(2 * width, 4 * width, 3, 2), block(4 * width, 2 * width))
        self.pyramid = nn.Sequential(block(8 * width, 4 * width), Attention(4 * width))
        self.neck = CrossStage(6 * width, 2 * width)
        self.heads = nn.ModuleList(nn.Conv2d(c * width, 4 * self.BINS + self.CLASSES, 1) for c in (2, 4))
        self.register_buffer("bins", torch.arange(self.BINS, dtype=torch.float32).view(1, -1, 1, 1))

    def forward(self, x):
        fine = self.fine(x)
        pooled = [self.coarse(fine)]
        for _ in range(3):
            pooled.append(functional.max_pool2d(pooled[-1], 5, 1, 2))
        coarse = self.pyramid(torch.cat(pooled, 1))
        fine = self.neck(torch.cat([functional.interpolate(coarse, scale_factor=2.0), fine], 1))

        rows, centres = [], []
        for head, level in zip(self.heads, (fine, coarse), strict=True):
            rows.append(head(level).flatten(2))
            down, across = (torch.arange(size, dtype=x.dtype, device=x.device) + 0.5 for size in level.shape[2:])
            centres.append(torch.stack(torch.meshgrid(down, across, indexing="ij")).flatten(1))
        sides, classes = torch.cat(rows, 2).split([4 * self.BINS, self.CLASSES], 1)
        chances = sides.view(x.shape[0], 4, self.BINS, -1).transpose(1, 2).softmax(1)
        before, after = functional.conv2d(chances, self.bins).flatten(1, 2).chunk(2, 1)
        centre = torch.cat(centres, 1)
        return torch.cat([centre - before, centre + after], 1), classes.sigmoid()


def import_torchvision():
    """Beside a CPU build of PyTorch, PyPI's build lacks its compiled operators, and its import trips over two.

    Its models are plain Python, and need neither.
    """
    try:
        import torchvision
    except RuntimeError:
        for module in [name for name in sys.modules if name.partition(".")[0] == "torchvision"]:
            del sys.modules[module]
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
        import torchvision
    return torchvision


def _zoo(name, **keywords):
    return lambda: import_torchvision().models.get_model(name, **keywords)


# name: (what makes it, the side of its usual image)
NETWORKS = {
    **{
        name: (_zoo(name), 224)
        for name in (
            *("resnet50", "resnext50_32x4d", "mobilenet_v2", "mobilenet_v3_large", "efficientnet_b0"),
            *("regnet_y_400mf", "densenet121", "convnext_tiny"),
        )
    },
    "inception_v3": (_zoo("inception_v3", init_weights=False, aux_logits=False, transform_input=True), 299),
    "deeplabv3": (_zoo("deeplabv3_resnet50", weights_backbone=None), 256),
    "unet": (UNet, 256),
    "detector": (Detector, 256),
}


def network(name, side=None):
    make, usual = NETWORKS[name]
    torch.manual_seed(0)
    return enliven(make(), torch.randn(4, 3, side or usual, side or usual))


def exported(model, *examples, **keywords):
    """The bytes of its ONNX file, from the TorchScript exporter, which leaves in the most shape arithmetic."""
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, examples, file, dynamo=False, opset_version=17, **keywords)
    return file.getvalue()


def leaves(result):
    if isinstance(result, dict):
        result = list(result.values())
    return [leaf for each in result for leaf in leaves(each)] if isinstance(result, list | tuple) else [result]


def error_of(got, wanted):
    """The worst among the outputs: the largest difference, relative to the spread of the wanted values."""
    errors = []
    for ours, theirs in zip(leaves(got), leaves(wanted), strict=True):
        ours, theirs = torch.as_tensor(ours).cpu().double(), torch.as_tensor(theirs).cpu().double()
        assert ours.shape == theirs.shape
        errors.append(float(((ours - theirs).abs().max() / theirs.std()).nan_to_num(float("inf"))))
    return max(errors)
