"""Real photographs: the demo's cat, and the temple and the flower that come with scikit-learn."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

import convsmith as cs

MEAN, STD = np.array([0.485, 0.456, 0.406], np.float32), np.array([0.229, 0.224, 0.225], np.float32)


def photographs():
    folder = Path(find_spec("sklearn").origin).parent / "datasets" / "images"
    cat = Image.fromarray(np.load(Path(cs.__file__).with_name("cli") / "cat.npy"))
    return [cat, *(Image.open(folder / name).convert("RGB") for name in ("china.jpg", "flower.jpg"))]


def crops(count, seed):
    """A batch for an ImageNet classifier, from each photograph in turn."""
    random, whole, images = np.random.default_rng(seed), photographs(), []
    for index in range(count):
        photograph = whole[index % len(whole)]
        side = int(min(photograph.size) * random.uniform(0.75, 1))
        left, top = (int(random.integers(size - side + 1)) for size in photograph.size)
        images.append(np.asarray(photograph.resize((224, 224), box=(left, top, left + side, top + side))))
    return np.ascontiguousarray(((np.array(images, np.float32) / 255 - MEAN) / STD).transpose(0, 3, 1, 2))
