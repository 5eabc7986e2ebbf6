"""Compiles timm's and torchvision's architectures with seeded weights, and compares each with PyTorch in float32.

    python -m tools.census [--count 150] [--device cuda] [--jobs 2] [NAME ...]

timm's are taken in turns from its families, so that no family has two before all have one.
"""

import argparse
import itertools
import multiprocessing
import re
import sys
import time
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import convsmith as cs
from convsmith.bench.networks import enliven
from tests.networks import error_of, import_torchvision

TOLERANCE, REQUIRED_SHARE = 1e-3, 0.98
MAX_PARAMETERS = 100e6


def _parameters(make: Any) -> int:
    try:
        with torch.device("meta"):
            return sum(each.numel() for each in make().parameters())
    except (NotImplementedError, RuntimeError):  # it reads a tensor's value as it is made
        return sum(each.numel() for each in make().parameters())


def _stem(name: str) -> str:
    return re.split(r"[_\d]", name)[0]


def timm_names(count: int) -> list[str]:
    import timm

    def members(family: str) -> Iterator[str]:
        """One for each stem of a name, as a family may hold several architectures. Their small sizes come first."""
        names = timm.list_models(module=family, exclude_filters="test_*")
        small = re.compile(r"atto|femto|pico|nano|tiny|xs|small|_s\b|_t\b|0\b")
        for _, group in itertools.groupby(sorted(names, key=_stem), _stem):
            ranked = sorted(group, key=lambda name: not small.search(name))[:4]
            fitting = (n for n in ranked if _parameters(partial(timm.create_model, n)) < MAX_PARAMETERS)
            yield from itertools.islice(fitting, 1)

    turns = itertools.zip_longest(*map(members, sorted(timm.list_modules())))
    return [f"timm/{name}" for name in itertools.islice(filter(None, itertools.chain.from_iterable(turns)), count)]


def torchvision_names() -> list[str]:
    models = import_torchvision().models

    def size(name: str) -> int:
        return int(models.get_model_weights(name).DEFAULT.meta["num_params"])

    classifiers = {_stem(name): name for name in sorted(models.list_models(models), key=size, reverse=True)}
    others = (*models.list_models(models.segmentation), *models.list_models(models.optical_flow))
    return [f"torchvision/{name}" for name in (*sorted(classifiers.values()), *others)]


def _model(name: str) -> tuple[torch.nn.Module, list[torch.Tensor]]:
    (library, _, name), models = name.partition("/"), import_torchvision().models
    torch.manual_seed(0)
    if library == "timm":
        import timm

        model = timm.create_model(name)
        return model, [torch.randn(1, *model.pretrained_cfg["input_size"])]
    keywords = {"weights_backbone": None} if name in models.list_models(models.segmentation) else {}
    side = 299 if name == "inception_v3" else 224
    return models.get_model(name, **keywords), list(torch.randn(2 if "raft" in name else 1, 1, 3, side, side))


def outcome(device: str, name: str) -> tuple[bool, str]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    model, inputs = _model(name)
    for weight in model.parameters():  # a branch that starts scaled away would hide faults
        if weight.abs().max() < 1e-3:
            torch.nn.init.normal_(weight, std=0.1)
    enliven(model, *(torch.randn(4, *each.shape[1:]) for each in inputs))
    model, inputs, start = model.eval().to(device), [each.to(device) for each in inputs], time.monotonic()
    try:
        with torch.no_grad(), cs.options(device=device):
            error = error_of(cs.compile(model, *inputs)(*inputs), model(*inputs))
    except cs.Error as refusal:
        return False, " ".join(str(refusal).split())
    return error < TOLERANCE, f"error {error:.1e}, in {time.monotonic() - start:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="such as timm/resnet18; by default, all")
    parser.add_argument("--count", type=int, default=150, help="of timm's")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--jobs", type=int, default=1)
    given = parser.parse_args()
    names, matches = given.names or [*torchvision_names(), *timm_names(given.count)], 0
    with multiprocessing.get_context("spawn").Pool(given.jobs, maxtasksperchild=8) as pool:
        for name, (is_good, text) in zip(names, pool.imap(partial(outcome, given.device), names), strict=True):
            print(f"{'ok' if is_good else 'FAILED':6} {name:48} {text}", flush=True)
            matches += is_good
    print(f"{matches} of {len(names)} compile and match on {given.device}.")
    sys.exit(matches < REQUIRED_SHARE * len(names))


if __name__ == "__main__":
    main()
