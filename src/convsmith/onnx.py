"""convsmith as an ONNX backend: `Backend.prepare(model).run(inputs)`, under the options in force."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from convsmith.engine.engine import Engine
from convsmith.errors import Error
from convsmith.frontends.compiler import compile
from convsmith.frontends.onnx_files import library
from convsmith.frontends.onnx_models import read_onnx
from convsmith.runtime import driver
from convsmith.settings import current_options, options

library()
from onnx import helper  # noqa: E402 (the line above says what to install)
from onnx.backend import base  # noqa: E402

__all__ = ["Backend", "BackendRep"]


class BackendRep(base.BackendRep):
    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes an array, a sequence or a mapping of names. The result can be indexed by position or by name."""
        if isinstance(inputs, Mapping):
            results = self.engine(dict(inputs))
        else:
            results = self.engine(*(inputs if isinstance(inputs, list | tuple) else [inputs]))
        outputs = base.namedtupledict("Outputs", [port.name for port in self.engine.outputs])
        return outputs(*(results if isinstance(results, tuple) else [results]))


class Backend(base.Backend):
    """The devices are "CPU", "CUDA" and "CUDA:N". Under `cs.options(device="emulator")`, that stands in for all."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        kind = device.upper().partition(":")[0]
        return kind == "CPU" or (kind == "CUDA" and (current_options()[0].device == "emulator" or not driver.absence()))

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            read_onnx(model)
        except Error:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: Any, device: str | None = None, **kwargs: Any) -> BackendRep:
        """Keywords that `cs.compile` knows are passed on. With no device, the options choose."""
        known = {
            name: kwargs[name]
            for name in ("shapes", "dtype", "precision", "io_dtype", "keep_float32", "calibration", "seed")
            if name in kwargs
        }
        chooses = device is not None and current_options()[0].device != "emulator"
        with options(device=str(device).lower()) if chooses else nullcontext():
            return BackendRep(compile(model, **known))

    @classmethod
    def run_model(cls, model: Any, inputs: Any, device: str | None = None, **kwargs: Any) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls, node: Any, inputs: Any, device: str | None = None, outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """`opset_version` is the newest by default."""
        names = [name for name in node.input if name]
        arrays = {name: np.asarray(inputs[name if isinstance(inputs, Mapping) else i]) for i, name in enumerate(names)}
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        graph = helper.make_graph(
            [node], "node", ports, [helper.make_empty_tensor_value_info(n) for n in node.output if n]
        )
        opset = helper.make_opsetid("", kwargs.pop("opset_version", library().defs.onnx_opset_version()))
        return cls.run_model(helper.make_model(graph, opset_imports=[opset]), arrays, device, **kwargs)
