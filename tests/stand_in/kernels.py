"""Modules, launches and tensor maps. Whatever is known of a kernel's parameters is read from its source."""

import ctypes
import re
import struct
from dataclasses import dataclass, replace

from convsmith.emulator import build
from convsmith.emulator.device import Geometry, encoded_map
from convsmith.program.tensor_map import TensorMap
from convsmith.spec.target import target_for
from tests.stand_in.order import Finding, require

MAP_BYTES = 128
_SCRAMBLE, _UNSAFE_BIT, _SMALL_TENSOR_BYTES = 0x5A5A_A5A5_5A5A_A5A5, 1 << 21, 128 * 1024


def require_loadable(image, machine):
    """By the programming guide's rules of binary, PTX and minor version compatibility."""
    if image.architecture.startswith("compute"):
        require(image.cuda <= machine.driver, "UNSUPPORTED_PTX_VERSION")
        require(image.capability <= machine.capability, "NO_BINARY_FOR_GPU")
        return
    require(image.cuda // 1000 <= machine.driver // 1000, "INVALID_IMAGE")
    is_exact = image.architecture.endswith("a") or machine.capability in (87, 110)  # Jetsons take only their own
    same_major = image.capability // 10 == machine.capability // 10 and image.capability <= machine.capability
    require(image.capability == machine.capability if is_exact else same_major, "NO_BINARY_FOR_GPU")


class Function:
    def __init__(self, image, name):
        require(f"\n{name}(const Config::Params" in image.source, "NOT_FOUND")
        self.name, self.image, self.most_shared_bytes = name, image, 48 * 1024
        fields, size = re.findall(
            r"(?s)struct Params \{(.*?)\};\s*static_assert\(sizeof\(Params\) == (\d+)", image.source
        )[-1]
        self.parameter_bytes, self.map_count = int(size), fields.count("TensorMap ")  # the maps come first
        self.most_threads = int(re.findall(r"__launch_bounds__\((\d+)", image.source)[-1])

    def entry(self):
        return build.kernel_address(self.name, self.image.source, target_for(self.image.built_for))


@dataclass(frozen=True)
class Launch:
    function: Function
    geometry: Geometry
    parameters: bytes  # copied at the call, as the driver does

    @classmethod
    def of(cls, function, config, arguments):
        threads = config.blockDimX * config.blockDimY * config.blockDimZ
        grid = (config.gridDimX, config.gridDimY, config.gridDimZ)
        require(0 < threads <= function.most_threads, "INVALID_VALUE")
        require(min(grid) > 0 and grid[0] < 2**31 and max(grid[1:]) < 2**16, "INVALID_VALUE")
        require(config.sharedMemBytes <= function.most_shared_bytes, "INVALID_VALUE")
        parameters = ctypes.string_at(ctypes.c_void_p.from_address(arguments).value, function.parameter_bytes)
        return cls(function, Geometry(grid, (1, 1, 1), threads, config.sharedMemBytes, False), parameters)

    def in_clusters(self, sides, machine):
        cluster = (sides.x, sides.y, sides.z)
        require(machine.capability >= 90, "NOT_SUPPORTED")
        divides = all(size % side == 0 for size, side in zip(self.geometry.grid, cluster, strict=True))
        require(divides and sides.x * sides.y * sides.z <= 8, "INVALID_CLUSTER_SIZE")
        return replace(self, geometry=self.geometry._replace(cluster=cluster))

    def programmatic(self):
        return replace(self, geometry=self.geometry._replace(dependent=True))


class TensorMaps:
    """A map is opaque: it holds the number of its recipe, one flag, and its address in scrambled form."""

    def __init__(self, machine):
        self._machine, self._recipes = machine, []

    def encode(self, location, recipe: TensorMap, address):
        require(self._machine.capability >= 90, "NOT_SUPPORTED")
        require(recipe.why_unsupported() is None, "INVALID_VALUE")
        self._recipes.append(recipe)
        flags = _UNSAFE_BIT if self._machine.driver <= 13010 else 0
        ctypes.memmove(location, struct.pack("2Q", len(self._recipes), flags).ljust(MAP_BYTES, b"\0"), MAP_BYTES)
        self.move(location, address)

    def move(self, location, address):
        require(address % 16 == 0, "INVALID_VALUE")
        ctypes.c_uint64.from_address(location + 16).value = address ^ _SCRAMBLE

    def for_the_emulator(self, launch):
        """The launch's parameters, with each map in the emulator's form."""
        parameters = bytearray(launch.parameters)
        for offset in range(0, launch.function.map_count * MAP_BYTES, MAP_BYTES):
            number, flags, scrambled = struct.unpack_from("3Q", parameters, offset)
            if not 0 < number <= len(self._recipes):
                raise Finding(f"{launch.function.name} has a tensor map that is not as the driver wrote it")
            recipe = self._recipes[number - 1]
            if flags & _UNSAFE_BIT and recipe.span_bytes < _SMALL_TENSOR_BYTES:
                raise Finding(f"{launch.function.name} has a small tensor's map with the unsafe bit set")
            parameters[offset : offset + MAP_BYTES] = encoded_map(recipe, scrambled ^ _SCRAMBLE).ljust(MAP_BYTES, b"\0")
        return parameters
