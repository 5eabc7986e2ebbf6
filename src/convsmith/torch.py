"""convsmith for PyTorch: its layers, `convert`, and `torch.compile(model, backend="convsmith")`.

Installing convsmith registers that name. From a source tree, importing this module does.
"""

from torch import _dynamo

from convsmith.frontends.torch_backend import backend
from convsmith.frontends.torch_layers import Conv2d, ConvTranspose2d, convert
from convsmith.ops.autograd.operators import teach_the_flop_counter

__all__ = ["Conv2d", "ConvTranspose2d", "backend", "convert"]

teach_the_flop_counter()
if "convsmith" not in _dynamo.list_backends(exclude_tags=()):
    _dynamo.register_backend(backend, "convsmith")
