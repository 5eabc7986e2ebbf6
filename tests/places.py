"""The devices that tests run on, and how a strided host array gets to each."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import convsmith as cs

ARCHS = ("sm_75", "sm_80", "sm_90")


@dataclass(frozen=True)
class Place:
    device: str
    arch: str | None = None

    def __str__(self):
        return "-".join(filter(None, (self.device, self.arch)))

    def options(self, **more):
        return cs.options(device=self.device, arch=self.arch, **more)

    def mirror(self, buffer):
        return Mirror(buffer, self.device == "cuda")

    def put(self, array):
        """A copy with the same strides."""
        if self.device != "cuda":
            return array
        base = array if array.base is None else array.base
        return self.mirror(base.ravel("K")).view_like(array)

    def get(self, array):
        return array.double().cpu().numpy() if self.device == "cuda" else array.astype(np.float64)

    def conv2d(self, *arrays, **keywords):
        with self.options():
            return self.get(cs.conv2d(*map(self.put, arrays), **keywords))


class Mirror:
    """A flat host buffer, or its copy on the GPU, from which views are taken."""

    def __init__(self, buffer, on_gpu):
        self.host, self.on_gpu = buffer, on_gpu
        if on_gpu:
            self.device = torch.from_numpy(buffer.view(np.uint8)).cuda().view(getattr(torch, buffer.dtype.name))

    def view_like(self, view):
        """`view` is a view of the host buffer."""
        if not self.on_gpu:
            return view
        offset_bytes = view.ctypes.data - self.host.ctypes.data if view.size else 0
        if min(view.strides) >= 0:
            strides = [stride // view.itemsize for stride in view.strides]
            return self.device.as_strided(view.shape, strides, offset_bytes // view.itemsize)
        # PyTorch has no negative strides.
        interface = view.__array_interface__ | {"data": (self.device.data_ptr() + offset_bytes, False)}
        return SimpleNamespace(__cuda_array_interface__=interface, owner=self.device)

    def fetch(self):
        """The host buffer, with whatever was written to its copy."""
        if self.on_gpu:
            self.host.view(np.uint8)[:] = self.device.view(torch.uint8).cpu().numpy()
        return self.host


CPU = Place("cpu")
EMULATORS = [Place("emulator", arch) for arch in ARCHS]
GPUS = [Place("cuda", arch) for arch in (*ARCHS[:2], None)]
PLACES = [CPU, *EMULATORS, *GPUS]


def marks_of(place):
    return [pytest.mark.gpu] if place.device == "cuda" else []


def on(places):
    return pytest.mark.parametrize("place", [pytest.param(p, id=str(p), marks=marks_of(p)) for p in places])
