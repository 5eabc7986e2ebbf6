"""Classify a photograph with a pretrained ResNet-18 whose every convolution is cs.conv2d, and compare with PyTorch.

    pip install torch safetensors huggingface_hub
    python examples/resnet18.py [model.safetensors]

Batch norm is folded into the weights; bias, residual and ReLU run inside the convolution's kernel.
"""

import sys
from collections.abc import Callable
from importlib.resources import files

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

import convsmith as cs

MODEL = "timm/resnet18.a1_in1k"
Weights = dict[str, Tensor]
# (weights, the convolution's name, its batch norm's name, input, stride, ReLU?, residual) -> output
Unit = Callable[[Weights, str, str, Tensor, int, bool, Tensor | None], Tensor]


def pytorch_unit(w: Weights, conv: str, norm: str, x: Tensor, stride: int, relu: bool, skip: Tensor | None) -> Tensor:
    y = functional.conv2d(x, w[f"{conv}.weight"], None, stride, w[f"{conv}.weight"].shape[-1] // 2)
    y = functional.batch_norm(y, *(w[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias")))
    y = y if skip is None else y + skip
    return y.relu() if relu else y


def convsmith_unit(w: Weights, conv: str, norm: str, x: Tensor, stride: int, relu: bool, skip: Tensor | None) -> Tensor:
    scale = w[f"{norm}.weight"] / (w[f"{norm}.running_var"] + 1e-5).sqrt()
    weight = (w[f"{conv}.weight"] * scale[:, None, None, None]).to(x.dtype, memory_format=torch.channels_last)
    bias = (w[f"{norm}.bias"] - w[f"{norm}.running_mean"] * scale).to(x.dtype)
    epilogue = (lambda y: cs.relu(y + skip)) if skip is not None else "relu" if relu else None
    return cs.conv2d(x, weight, bias, stride, weight.shape[-1] // 2, epilogue=epilogue)


def resnet18(w: Weights, x: Tensor, unit: Unit) -> Tensor:
    x = functional.max_pool2d(unit(w, "conv1", "bn1", x, 2, True, None), 3, 2, 1)
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in w else 1
        skip = unit(w, f"{block}.downsample.0", f"{block}.downsample.1", x, 2, False, None) if stride == 2 else x
        x = unit(w, f"{block}.conv1", f"{block}.bn1", x, stride, True, None)
        x = unit(w, f"{block}.conv2", f"{block}.bn2", x, 1, True, skip)
    return functional.linear(x.float().mean((2, 3)), w["fc.weight"], w["fc.bias"]).softmax(1)[0]


def main(path: str | None = None) -> None:
    if path is None:
        from huggingface_hub import hf_hub_download

        path = hf_hub_download(MODEL, "model.safetensors")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    weights = load_file(path, device)
    photograph = np.load(str(files("convsmith.cli") / "cat.npy")) / 255
    image = torch.tensor((photograph - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225], device=device)
    image = image[None].permute(0, 3, 1, 2)

    torch.backends.cudnn.allow_tf32 = False
    theirs = resnet18(weights, image.float(), pytorch_unit).topk(5)
    with cs.options(tune="full"):
        ours = resnet18(weights, image.half(), convsmith_unit).topk(5)
    for name, top in (("PyTorch, float32", theirs), ("convsmith, float16", ours)):
        print(f"{name:19}", "  ".join(f"class {i} {p:6.2%}" for p, i in zip(*top, strict=True)))
    if not torch.equal(ours.indices, theirs.indices):
        sys.exit("The top five differ.")
    print(f"The top five agree, on {device}.")


if __name__ == "__main__":
    main(*sys.argv[1:2])
