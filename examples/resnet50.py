"""Classifies a photograph with a pretrained ResNet-50 as one engine, and compares the answer with PyTorch's.

    pip install timm
    python examples/resnet50.py PHOTO [WEIGHTS]

Without a file of weights, timm fetches timm/resnet50.a1_in1k from the Hugging Face hub.
"""

import sys

import timm
import torch
from PIL import Image, ImageOps
from timm.data import ImageNetInfo, create_transform, resolve_model_data_config

import convsmith as cs


def main(photo: str, weights: str | None = None) -> None:
    model = timm.create_model("resnet50.a1_in1k", pretrained=not weights, checkpoint_path=weights).eval()
    transform = create_transform(**resolve_model_data_config(model))
    image = transform(ImageOps.exif_transpose(Image.open(photo)).convert("RGB"))[None]

    on_gpu = torch.cuda.is_available()
    x = image.cuda() if on_gpu else image
    engine = cs.compile(model, x, dtype="float16" if on_gpu else None)
    ours = engine(x)[0].cpu().softmax(0).topk(5)
    with torch.no_grad():
        theirs = model(image)[0].softmax(0).topk(5)

    for chance, index in zip(*ours, strict=True):
        print(f"{chance:6.1%}  {ImageNetInfo().index_to_description(int(index))}")
    if not torch.equal(ours.indices, theirs.indices):
        sys.exit(f"PyTorch's top five are {theirs.indices.tolist()}, and these are {ours.indices.tolist()}")
    print(f"PyTorch has the same top five. The engine ran on {engine.device}.")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
