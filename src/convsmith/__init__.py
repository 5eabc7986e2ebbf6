"""convsmith generates, compiles, tunes and runs convolution kernels on NVIDIA GPUs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from convsmith._public import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        """Importing the package costs nothing until it is used. Two of its modules need libraries of their own."""
        if name in ("onnx", "torch"):
            return import_module(f"{__name__}.{name}")
        if name == "__all__" or not name.startswith("_"):
            public = import_module(f"{__name__}._public")
            globals().update({each: getattr(public, each) for each in ("__all__", *public.__all__)})
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
