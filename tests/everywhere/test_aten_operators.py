"""Each ATen operator that we translate, in every type, on PyTorch's OpInfo samples. It must agree, or be refused."""

import re

import pytest
import torch
from torch.utils import _pytree as pytree

import convsmith as cs
from convsmith.frontends.torch_indexing import INDEXING
from convsmith.frontends.torch_operators import TRANSLATIONS
from tests.aten_samples import TYPES, calls_of, translated
from tests.networks import Function
from tests.places import CPU, EMULATORS, GPUS, on

pytestmark = pytest.mark.filterwarnings("ignore")
TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float32: 1e-4, torch.float64: 1e-7}
# test_indexing.py has those that OpInfo does not reach.
SAMPLED = sorted(name for name in TRANSLATIONS | INDEXING if not re.search(r"\.|cudnn|col2im", name))
if torch.__version__ < "2.9":
    SAMPLED.remove("grid_sampler_3d")


def results_in_float64(call):
    def widened(tensor):
        return tensor.double() if tensor.is_floating_point() else tensor

    args, kwargs = pytree.tree_map_only(torch.Tensor, widened, (call.args, call.kwargs))
    return pytree.tree_leaves(call.operator(*args, **kwargs))


def defined(call, wanted):
    """C leaves the conversion of a float undefined where the integer type cannot hold it."""
    source = call.args[0]
    if "_to_copy" not in str(call.operator) or not source.is_floating_point() or wanted.is_floating_point():
        return torch.ones_like(wanted, dtype=torch.bool)
    return (source.double().trunc() == wanted.double()) | (wanted.dtype == torch.bool)


def sort_options(x, dim=-1, descending=False, stable=None):
    return {"stable": True, "dim": dim, "descending": descending}


def with_ties_in_order(call):
    """topk and sort leave the order of equal elements open, and ours is that of a stable sort."""
    if "sort" in str(call.operator):
        return call._replace(result=torch.ops.aten.sort.stable(call.args[0], **sort_options(*call.args, **call.kwargs)))
    x, k, dim, largest, _ = (*call.args, *(-1, True, True)[len(call.args) - 2 :])
    ranked = x.sort(stable=True, dim=dim, descending=largest)
    return call._replace(result=[each.narrow(dim, 0, k) if x.ndim else each for each in ranked])


def compare(call, results):
    call = with_ties_in_order(call) if re.search("topk|sort", str(call.operator)) else call
    for index, (got, wanted) in enumerate(zip(results, pytree.tree_leaves(call.result), strict=True)):
        if got is None:
            continue
        wanted = wanted.cpu()  # where there is a GPU, some samples of _to_copy name it
        assert got.shape == wanted.shape, call
        assert got.dtype == (wanted.dtype if wanted.is_floating_point() else torch.float64), call
        rtol = atol = TOLERANCES.get(wanted.dtype, 0)
        if wanted.dtype == torch.uint8 and "upsample_bi" in str(call.operator):
            atol = 1  # PyTorch's weights are in fixed point, so a tie may round the other way
        agrees = torch.isclose(got.double(), wanted.double(), rtol, atol, equal_nan=True) | ~defined(call, wanted)
        if not agrees.all() and wanted.is_floating_point():  # some of PyTorch's CPU kernels accumulate in 16 bits
            agrees |= torch.isclose(got.double(), results_in_float64(call)[index].double(), rtol, atol)
        assert agrees.all(), f"{call} gives {got[~agrees]}, and PyTorch {wanted[~agrees]}"


@on([CPU, GPUS[-1]])
@pytest.mark.parametrize("name", SAMPLED)
def test_opinfo_samples(place, name, request):
    compared = 0
    with place.options():
        for dtype in TYPES:
            for call in calls_of(name, dtype, max(request.config.getoption("seeds") // 2, 2)):
                if not isinstance(results := translated(call, place.device), str):
                    compare(call, results)
                    compared += 1
    assert compared


@on([CPU, EMULATORS[-1], GPUS[-1]])
def test_a_sum_of_truths_is_a_truth(place):
    x = torch.tensor([3, 0.5, -1])
    with place.options():
        assert cs.compile(Function(lambda x: x * ((x > 0) + (x > 1))), x)(x).tolist() == [3, 0.5, 0]
