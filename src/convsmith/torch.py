"""convsmith for PyTorch: `torch.compile(model, backend="convsmith")`.

Installing convsmith registers that name. From a source tree, importing this module does.
"""

from torch import _dynamo

from convsmith.frontends.torch_backend import backend

__all__ = ["backend"]

if "convsmith" not in _dynamo.list_backends(exclude_tags=()):
    _dynamo.register_backend(backend, "convsmith")
