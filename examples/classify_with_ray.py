"""Classifies a folder of images with Ray Data: one engine, sent to a worker on each GPU of the cluster.

    pip install "ray[data]" pillow
    python examples/classify_with_ray.py MODEL FOLDER OUT.csv

MODEL is an ONNX file or an engine that takes ImageNet-normalised NCHW images, in batches of any size. RAY_ADDRESS names
a cluster whose machines all see FOLDER; without it, Ray starts one here. With no GPU, one worker runs on the CPU.
"""

import argparse
import csv
import io
from pathlib import Path
from typing import Any

import numpy as np
import ray
from PIL import Image, ImageOps

import convsmith as cs

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
SUFFIXES = ["jpg", "jpeg", "png", "bmp", "webp"]


def decode(row: dict[str, Any], size: tuple[int, int]) -> dict[str, Any]:
    picture = ImageOps.exif_transpose(Image.open(io.BytesIO(row["bytes"]))).convert("RGB")
    return {"path": row["path"], "image": np.asarray(ImageOps.fit(picture, size))}


class Classifier:
    def __init__(self, engine: cs.Engine) -> None:
        self.engine = engine  # it binds to the GPU that Ray gave this worker

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        images = ((batch["image"] / np.float32(255) - MEAN) / STD).transpose(0, 3, 1, 2)
        scores = self.engine.flat_outputs(images.astype(self.engine.inputs[0].dtype))[0]
        return {"path": batch["path"], "class": scores.argmax(1), "device": [self.engine.device] * len(scores)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "folder", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--batch", type=int, default=32)
    given = parser.parse_args()

    ray.init(include_dashboard=False)
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if given.model.suffix == ".onnx":
        engine = cs.compile(given.model, dtype="float16" if gpus else None)
    else:
        engine = cs.load(given.model)
    height, width = (side if isinstance(side, int) else 224 for side in engine.inputs[0].shape[2:])

    classes = (
        ray.data.read_binary_files(str(given.folder.resolve()), include_paths=True, file_extensions=SUFFIXES)
        .map(decode, fn_args=((width, height),))
        .map_batches(
            Classifier,
            fn_constructor_args=(engine,),
            batch_size=given.batch,
            compute=ray.data.ActorPoolStrategy(size=gpus or 1),
            num_gpus=min(gpus, 1),
            num_cpus=0,
        )
    )
    rows = sorted(classes.iter_rows(), key=lambda row: row["path"])
    with given.out.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["path", "class", "device"])
        writer.writeheader()
        writer.writerows(rows)
    print(f"Wrote the classes of {len(rows)} images to {given.out}.")


if __name__ == "__main__":
    main()
