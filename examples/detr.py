"""Find the objects in a photograph with a pretrained DETR, and compare the boxes with PyTorch's.

pip install torch transformers timm pillow
python examples/detr.py photograph.jpg
"""

import sys

import torch
from PIL import Image
from transformers import AutoImageProcessor, DetrForObjectDetection

import convsmith as cs

MODEL = "facebook/detr-resnet-50"


def main(path: str, side: int = 800) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    processor = AutoImageProcessor.from_pretrained(MODEL, size={"shortest_edge": side, "longest_edge": 1333})
    model = DetrForObjectDetection.from_pretrained(MODEL).to(device)
    image = Image.open(path).convert("RGB")
    inputs = processor(image, return_tensors="pt").to(device)

    engine = cs.compile(model, kwargs=inputs)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        ours, theirs = (
            processor.post_process_object_detection(run(**inputs), 0.9, [image.size[::-1]])[0]
            for run in (engine, model)
        )
    for label, score, box in zip(ours["labels"], ours["scores"], ours["boxes"], strict=True):
        print(f"{model.config.id2label[int(label)]:12} {score:6.1%} at {box.round().int().tolist()}")
    if not torch.equal(ours["labels"], theirs["labels"]) or not torch.allclose(
        ours["boxes"], theirs["boxes"], atol=0.5
    ):
        sys.exit("PyTorch finds other boxes.")
    print(f"PyTorch finds the same boxes, on {device}.")


if __name__ == "__main__":
    main(sys.argv[1])
