"""convsmith for PyTorch: its layers, `convert`, and `torch.compile(model, backend="convsmith")`.

Installing convsmith registers that name. From a source tree, importing this module does.
"""

from convsmith.frontends.torch_backend import backend
from convsmith.frontends.torch_layers import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    convert,
)
from convsmith.ops.autograd.operators import teach_the_flop_counter
from convsmith.runtime.torch_private import register_backend

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d", "backend", "convert"]

teach_the_flop_counter()
register_backend(backend, "convsmith")
