"""One image filter against NPP's and CuPy's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from convsmith.bench import npp
from convsmith.bench.compare import floor_us
from convsmith.bench.images import ImageFilter
from convsmith.bench.stopwatch import race, race_apart
from convsmith.errors import DeviceError
from convsmith.ops.reports import explain
from convsmith.runtime.gpu import current_ordinal, gpu_at
from convsmith.settings import options
from convsmith.spec.dtype import DType
from convsmith.tuning.measure import operand_sets

Peer = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]  # takes the image, the weights and the output


@dataclass(frozen=True)
class FilterResult:
    """The times are of calls back to back. `apart` has the first four again, for calls that do not overlap."""

    layer: str
    npp_us: float | None  # None if the library is not installed
    cupy_us: float | None
    convsmith_us: float
    untuned_us: float
    floor_us: float
    kernel: str
    config: dict[str, Any]
    apart: dict[str, float | None] = field(default_factory=dict)


def compare_filter(case: ImageFilter, tune: str) -> FilterResult:
    target, size_bytes = gpu_at(current_ordinal()).target, 8 * case.height * case.width
    sets = [
        [torch.randn(case.height, case.pitch, device="cuda")[:, : case.width] for _ in range(3)]
        for _ in range(operand_sets(target.l2_bytes, size_bytes))
    ]
    function, weights = case.call()
    passes = [torch.from_numpy(each).cuda() for each in weights]
    passes = [passes[0][:, None], passes[1][None]] if case.separable else passes

    def ours(effort: str, image: torch.Tensor, _: torch.Tensor, out: torch.Tensor) -> None:
        with options(tune=effort):
            function(image, *weights, output=out, mode="nearest")

    def theirs(peer: Peer, *images: torch.Tensor) -> None:
        chain = images if case.separable else images[::2]
        for source, taps, result in zip(chain, passes, chain[1:], strict=False):
            peer(source, taps, result)

    contenders: dict[str, Callable[..., None]] = {
        "convsmith": partial(ours, tune),
        "untuned": partial(ours, "estimate"),
    }
    if npp.library():
        contenders["npp"] = partial(theirs, npp.convolve)
    if find_spec("cupy"):
        contenders["cupy"] = partial(theirs, _cupy_convolve)
    truth = _truth(sets[0][0], passes)
    for name, contender in contenders.items():
        sets[0][2].fill_(torch.nan)
        contender(*sets[0])
        if wrong := int((~((sets[0][2] - truth).abs() <= 1e-4 * truth.abs().mean())).sum()):
            raise DeviceError(f"{wrong} of {name}'s outputs for {case.name} differ from PyTorch's in float64")

    calls = {name: [partial(each, *images) for images in sets] for name, each in contenders.items()}
    times, separate = race(calls), race_apart(calls)
    apart = {f"{name}_us": separate.get(name) for name in ("npp", "cupy", "convsmith", "untuned")}
    with options(tune=tune):
        launch = explain(function, sets[0][0], *weights, output=sets[0][2], mode="nearest").launches[-1]
    own = (times["convsmith"], times["untuned"], floor_us(2 * case.multiply_adds, size_bytes, DType.float32, target))
    return FilterResult(case.name, times.get("npp"), times.get("cupy"), *own, launch.name, dict(launch.config), apart)


def _truth(image: torch.Tensor, passes: Sequence[torch.Tensor]) -> torch.Tensor:
    image = image.double()
    for weights in passes:
        (rows, columns), (height, width) = weights.shape, image.shape
        padded = torch.nn.functional.pad(image[None], (columns // 2,) * 2 + (rows // 2,) * 2, "replicate")[0]
        image = torch.zeros_like(image)
        for r, row in enumerate(weights.flip(0, 1).tolist()):
            for s, weight in enumerate(row):
                image.add_(padded[r : r + height, s : s + width], alpha=weight)
    return image


def _cupy_convolve(image: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> None:
    import cupy
    from cupyx.scipy import ndimage

    from convsmith.runtime.arrays.cupy_arrays import borrowed_stream

    with borrowed_stream(torch.cuda.current_stream().cuda_stream):
        ndimage.convolve(*map(cupy.asarray, (image, weights, out)), mode="nearest")
