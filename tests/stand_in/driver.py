"""The driver's functions. Each takes what cuda-bindings takes, and returns its results without the status."""

# ruff: noqa: N802

import ctypes
import itertools
import math
import struct
import threading
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

from cuda.bindings import driver as real

from convsmith.emulator import device as emulator
from convsmith.program.tensor_map import Im2col, TensorMap
from tests.stand_in.compiler import Image
from tests.stand_in.kernels import Function, Launch, TensorMaps, require_loadable
from tests.stand_in.order import Allocation, Clock, Event, Finding, Refusal, Stream, require

MODES = real.CUstreamCaptureMode
_WITH_EDGE_DATA = {
    "cuGraphAddDependencies_v2": "cuGraphAddDependencies",
    "cuStreamGetCaptureInfo_v3": "cuStreamGetCaptureInfo",
    "cuStreamUpdateCaptureDependencies_v2": "cuStreamUpdateCaptureDependencies",
}
_LEGACY, _CONTEXT = 1, 0xC0
_NEED_NO_CONTEXT = ("cuInit", "cuDriver", "cuDevice", "cuCtxPush", "cuCtxGetCurrent", "cuThread", "cuTensorMap")
# Another stream's capture forbids these, unless this thread has said that they have nothing to do with it.
_UNSAFE_BESIDE_A_CAPTURE = ("cuMemAlloc", "cuMemFree", "cuStreamSynchronize", "cuEventSynchronize", "cuEventQuery")


@dataclass(eq=False)
class Graph:
    work: dict = field(default_factory=dict)  # a Launch or an Event for each node, in the order of their adding
    after: dict = field(default_factory=dict)  # the nodes that each node depends on


@dataclass
class Capture:
    graph: Graph
    mode: object
    thread: int
    invalidated: bool = False
    last: list = field(default_factory=list)  # the nodes that the next one follows


class _PerThread(threading.local):
    def __init__(self):
        self.contexts, self.mode = [], MODES.CU_STREAM_CAPTURE_MODE_GLOBAL


class Bindings:
    """cuda-bindings' own types, with the stand-in's functions."""

    def __init__(self, stand_in):
        self._stand_in, self.CUDA_VERSION = stand_in, stand_in.machine.bindings or stand_in.machine.driver

    def __getattr__(self, name):
        if not (name.startswith("cu") and name[2].isupper()):
            return getattr(real, name)
        if self.CUDA_VERSION < 13000:  # there, the functions without the suffix take no edge data
            name = _WITH_EDGE_DATA.get(name, "v1" if name in _WITH_EDGE_DATA.values() else name)
        function = getattr(self._stand_in, name)
        return lambda *arguments: self._stand_in.call(name, function, arguments)


class Driver:
    def __init__(self, machine):
        self.machine, self.findings, self.calls = machine, [], Counter()
        self.launches, self.allocations, self.retained_contexts = [], [], 0
        self.duration_us = lambda launch: 2 + math.prod(launch.geometry.grid) / 8
        self.library = SimpleNamespace(cuInit=lambda flags: 0, cuDriverGetVersion=self._write_version)
        self._lock, self._thread, self._scalars = threading.RLock(), _PerThread(), itertools.count(0x1000, 0x10)
        self._objects = {_LEGACY: Stream(_LEGACY, blocking=True)}
        self._host, self._submitted, self._maps = Clock(), Clock(), TensorMaps(machine)

    def _write_version(self, pointer):
        pointer[0] = self.machine.driver

    def excuse_findings(self):
        """Those so far, and those to come."""
        self.findings = deque(maxlen=0)

    def call(self, name, function, arguments):
        with self._lock:
            self.calls[name] += 1
            try:
                require(self._thread.contexts or name.startswith(_NEED_NO_CONTEXT), "INVALID_CONTEXT")
                if name.startswith(_UNSAFE_BESIDE_A_CAPTURE):
                    self._invalidate([each for each in self._captures() if self._forbids_unsafe_calls(each)])
                results = function(*arguments)
            except Refusal as refusal:
                return (getattr(real.CUresult, f"CUDA_ERROR_{refusal}"),)
            except Finding as finding:
                self.findings.append(str(finding))
                raise
        return real.CUresult.CUDA_SUCCESS, *(
            () if results is None else results if type(results) is tuple else [results]
        )

    # ---- Handles ----

    def _new(self, kind, thing):
        self._objects[number := next(self._scalars)] = thing
        return kind(number)

    def _get(self, handle, kind):
        require(isinstance(found := self._objects.get(int(handle)), kind), "INVALID_HANDLE")
        return found

    def _destroy(self, handle, kind):
        self._get(handle, kind)
        del self._objects[int(handle)]

    def live(self, kind):
        return [each for each in list(self._objects.values()) if isinstance(each, kind)]

    @property
    def used_bytes(self):
        return sum(each.size_bytes for each in self.allocations if not each.freed)

    # ---- Devices and contexts ----

    def cuInit(self, flags):
        require(self.machine.gpus, "NO_DEVICE")

    def cuDriverGetVersion(self):
        return self.machine.driver

    def cuDeviceGetCount(self):
        return self.machine.gpus

    def cuDeviceGet(self, ordinal):
        require(0 <= ordinal < self.machine.gpus, "INVALID_DEVICE")
        return real.CUdevice(ordinal)

    def cuDeviceGetName(self, length, device):
        return self.machine.name.encode().ljust(length, b"\0")

    def cuDeviceGetAttribute(self, attribute, device):
        return self.machine.attributes[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDevicePrimaryCtxRetain(self, device):
        self.retained_contexts += 1
        return real.CUcontext(_CONTEXT + int(device))

    def cuDevicePrimaryCtxRelease(self, device):
        require(self.retained_contexts, "INVALID_CONTEXT")
        self.retained_contexts -= 1

    def cuCtxPushCurrent(self, context):
        self._thread.contexts.append(int(context))

    def cuCtxPopCurrent(self):
        return real.CUcontext(self._thread.contexts.pop())

    def cuCtxGetCurrent(self):
        return real.CUcontext(self._thread.contexts[-1] if self._thread.contexts else 0)

    def cuCtxGetDevice(self):
        return real.CUdevice(self._thread.contexts[-1] - _CONTEXT)

    def cuCtxSynchronize(self):
        self._invalidate(self._captures())
        self._host.join(self._submitted)

    # ---- Streams and events ----

    def _stream(self, handle):
        return self._get(int(handle) or _LEGACY, Stream)

    def _submit(self, handle, overlaps=False):
        """Starts an operation. It follows what the host has waited for, and the legacy stream and blocking ones wait
        for each other."""
        stream = self._stream(handle)
        self._invalidate([stream.capture] if stream.capture else [])
        stream.clock.join(self._host)
        for other in self.live(Stream):
            if stream.blocking and other.blocking and _LEGACY in (stream.handle, other.handle):
                self._invalidate([other.capture] if other.capture else [], "STREAM_CAPTURE_IMPLICIT")
                stream.clock.join(other.clock)
        self._submitted[stream.handle] = stream.clock[stream.handle] = stream.clock.get(stream.handle, 0) + 1
        if not overlaps:
            stream.being_written.clear()
        return stream

    def cuStreamCreate(self, flags):
        handle = self._new(real.CUstream, stream := Stream(0, blocking=not flags & 1))
        stream.handle = int(handle)
        return handle

    def cuStreamDestroy(self, stream):
        self._destroy(stream, Stream)

    def cuStreamSynchronize(self, stream):
        self._host.join(self._submit(stream).clock)

    def cuStreamWaitEvent(self, stream, event, flags):
        waited, capture = self._get(event, Event), self._stream(stream).capture
        self._invalidate([capture] if capture else [], "STREAM_CAPTURE_ISOLATION")
        self._submit(stream).clock.join(waited.clock)

    def cuEventCreate(self, flags):
        return self._new(real.CUevent, Event(timed=not flags & 2))

    def cuEventDestroy(self, event):
        self._destroy(event, Event)

    def cuEventRecord(self, event, stream):
        self._record(self._get(event, Event), self._submit(stream))

    @staticmethod
    def _record(event, stream):
        event.clock, event.time_us = Clock(stream.clock), stream.time_us

    def cuEventQuery(self, event):
        """The GPU is as slow as it may be: no work is done until the host has waited for it."""
        require(self._host.has_passed(self._get(event, Event).clock), "NOT_READY")

    def cuEventSynchronize(self, event):
        self._host.join(self._get(event, Event).clock)

    def cuEventElapsedTime(self, start, end):
        first, last = events = self._get(start, Event), self._get(end, Event)
        require(all(each.timed and each.time_us is not None for each in events), "INVALID_HANDLE")
        require(all(self._host.has_passed(each.clock) for each in events), "NOT_READY")
        return (last.time_us - first.time_us) / 1e3

    # ---- Captures, which only a test begins ----

    def _captures(self):
        return [stream.capture for stream in self.live(Stream) if stream.capture]

    def _forbids_unsafe_calls(self, capture):
        if self._thread.mode == MODES.CU_STREAM_CAPTURE_MODE_RELAXED:
            return False
        if capture.thread == threading.get_ident():
            return capture.mode != MODES.CU_STREAM_CAPTURE_MODE_RELAXED
        return capture.mode == self._thread.mode == MODES.CU_STREAM_CAPTURE_MODE_GLOBAL

    @staticmethod
    def _invalidate(captures, status="STREAM_CAPTURE_UNSUPPORTED"):
        for capture in captures:
            capture.invalidated = True
        require(not captures, status)

    def cuThreadExchangeStreamCaptureMode(self, mode):
        before, self._thread.mode = self._thread.mode, mode
        return before

    def cuStreamBeginCapture(self, handle, mode):
        require((stream := self._stream(handle)).handle != _LEGACY, "STREAM_CAPTURE_UNSUPPORTED")
        stream.capture = Capture(Graph(), mode, threading.get_ident())

    def cuStreamEndCapture(self, handle):
        stream = self._stream(handle)
        capture, stream.capture = stream.capture, None
        require(not capture.invalidated, "STREAM_CAPTURE_INVALIDATED")
        return self._new(real.CUgraph, capture.graph)

    def cuStreamGetCaptureInfo(self, stream):
        require(self.machine.driver >= 12030, "CALL_REQUIRES_NEWER_DRIVER")
        last = self._stream(stream).capture.last
        return self.cuStreamIsCapturing(stream), 1, None, last, [None] * len(last), len(last)

    def cuStreamUpdateCaptureDependencies(self, stream, nodes, edges, count, flags):
        require(capture := self._stream(stream).capture, "ILLEGAL_STATE")
        require(all(int(node) in capture.graph.work for node in nodes), "INVALID_VALUE")
        replaces = flags == real.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
        capture.last = nodes[:count] if replaces else capture.last + nodes[:count]

    def cuStreamIsCapturing(self, stream):
        capture = self._stream(stream).capture
        return real.CUstreamCaptureStatus(0 if capture is None else 1 + capture.invalidated)

    # ---- Memory ----

    def allocation_at(self, address, size_bytes=0):
        return next((each for each in reversed(self.allocations) if each.holds(address, size_bytes)), None)

    def _touch(self, stream, address, size_bytes, writes, action):
        require(allocation := self.allocation_at(address, size_bytes), "INVALID_VALUE")
        if conflict := allocation.conflict(stream, writes):
            raise Finding(f"{action} {conflict}")
        return allocation

    def cuMemGetInfo(self):
        return self.machine.memory_bytes - self.used_bytes, self.machine.memory_bytes

    def cuMemAlloc(self, size_bytes, pooled=False):
        require(size_bytes > 0, "INVALID_VALUE")
        require(self.used_bytes + size_bytes <= self.machine.memory_bytes, "OUT_OF_MEMORY")
        self.allocations.append(Allocation(size_bytes, pooled))
        return real.CUdeviceptr(self.allocations[-1].address)

    def cuMemAllocAsync(self, size_bytes, stream):
        require(self.machine.pools, "NOT_SUPPORTED")
        on, address = self._submit(stream), self.cuMemAlloc(size_bytes, pooled=True)
        self._touch(on, int(address), size_bytes, True, "an allocation gives")
        return address

    def cuMemFreeAsync(self, address, stream):
        require(self.machine.pools, "NOT_SUPPORTED")
        self._touch(self._submit(stream), address, 0, True, "cuMemFreeAsync frees").freed = True

    def cuMemFree(self, address):
        """The documents say only that it may wait for the GPU, so here it never does."""
        host = Stream(0, False, Clock({**self._host, 0: 0}))
        self._touch(host, address, 0, True, "cuMemFree frees").freed = True

    def cuMemcpyHtoDAsync(self, address, host_address, size_bytes, stream):
        self._touch(self._submit(stream), address, size_bytes, True, "a copy writes")
        ctypes.memmove(address, host_address, size_bytes)

    def cuMemcpyDtoHAsync(self, host_address, address, size_bytes, stream):
        self._touch(self._submit(stream), address, size_bytes, False, "a copy reads")
        ctypes.memmove(host_address, address, size_bytes)

    def cuMemcpyDtoDAsync(self, destination, source, size_bytes, stream):
        self._touch(on := self._submit(stream), source, size_bytes, False, "a copy reads")
        self._touch(on, destination, size_bytes, True, "a copy writes")
        ctypes.memmove(destination, source, size_bytes)

    def cuMemsetD8Async(self, address, value, size_bytes, stream):
        self._touch(self._submit(stream), address, size_bytes, True, "a memset writes")
        ctypes.memset(address, value, size_bytes)

    def cuPointerGetAttribute(self, attribute, address):
        require(attribute.name.endswith("DEVICE_ORDINAL") and self.allocation_at(address), "INVALID_VALUE")
        return 0

    # ---- Modules ----

    def cuModuleLoadData(self, content):
        require_loadable(image := Image.decoded(content), self.machine)
        return self._new(real.CUmodule, image)

    def cuModuleUnload(self, module):
        image = self._get(module, Image)
        for handle, each in list(self._objects.items()):
            if each is image or (isinstance(each, Function) and each.image is image):
                del self._objects[handle]

    def cuModuleGetFunction(self, module, name):
        return self._new(real.CUfunction, Function(self._get(module, Image), name.decode()))

    def cuFuncSetAttribute(self, function, attribute, value):
        require(attribute.name.endswith("MAX_DYNAMIC_SHARED_SIZE_BYTES"), "INVALID_VALUE")
        require(value <= self.machine.shared_bytes_per_block, "INVALID_VALUE")
        self._get(function, Function).most_shared_bytes = value

    def cuLinkCreate(self, count, options, values):
        return self._new(int, SimpleNamespace(cubin=None))

    def cuLinkAddData(self, linker, kind, data, size_bytes, name, count, options, values):
        require_loadable(image := Image.decoded(data[:size_bytes]), self.machine)
        cubin = image._replace(architecture=f"sm_{self.machine.capability}", cuda=self.machine.driver)
        self._get(linker, SimpleNamespace).cubin = ctypes.create_string_buffer(cubin.encoded())

    def cuLinkComplete(self, linker):
        cubin = self._get(linker, SimpleNamespace).cubin
        return ctypes.addressof(cubin), len(cubin)

    def cuLinkDestroy(self, linker):
        self._destroy(linker, SimpleNamespace)

    # ---- Tensor maps ----

    def _encode(self, data_type, rank, address, sizes, strides, box, walk, swizzle):
        kind = data_type.name.removeprefix("CU_TENSOR_MAP_DATA_TYPE_")
        element_bytes = 4 if kind == "TFLOAT32" else int(kind.removeprefix("UINT")) // 8
        sizes, strides, box = (tuple(map(int, each)) for each in (sizes, strides, box))
        recipe = TensorMap(0, element_bytes, sizes, strides, box, walk, kind == "TFLOAT32")
        require(rank == len(sizes) == len(strides) + 1, "INVALID_VALUE")
        require(swizzle.name.endswith(f"_{recipe.row_bytes}B"), "INVALID_VALUE")
        self._maps.encode((tensor_map := real.CUtensorMap()).getPtr(), recipe, address)
        return tensor_map

    def cuTensorMapEncodeTiled(self, data_type, rank, address, sizes, strides, box, steps, _, swizzle, __, ___):
        return self._encode(data_type, rank, address, sizes, strides, box, None, swizzle)

    def cuTensorMapEncodeIm2col(
        self, data_type, rank, address, sizes, strides, lower, upper, channels, pixels, steps, _, swizzle, __, ___
    ):
        walk = Im2col(tuple(lower), tuple(upper), tuple(map(int, steps[1:-1])))
        return self._encode(data_type, rank, address, sizes, strides, (channels, pixels), walk, swizzle)

    def cuTensorMapReplaceAddress(self, tensor_map, address):
        require(tensor_map.getPtr() % 64 == 0, "INVALID_VALUE")
        self._maps.move(tensor_map.getPtr(), address)

    # ---- Launches ----

    def cuLaunchKernelEx(self, config, function, arguments, extra):
        launch, capture = (
            Launch.of(self._get(function, Function), config, arguments),
            self._stream(config.hStream).capture,
        )
        for attribute in config.attrs[: config.numAttrs] if config.numAttrs else ():
            if attribute.id == real.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
                launch = launch.in_clusters(attribute.value.clusterDim, self.machine)
            elif attribute.value.programmaticStreamSerializationAllowed:
                self._invalidate([capture] if capture and self.machine.driver < 12030 else [])
                launch = launch.programmatic()
        if capture:
            require(not capture.invalidated, "STREAM_CAPTURE_INVALIDATED")
            capture.last = [self._add_node(capture.graph, capture.last, launch)]
        else:
            self._run(launch, config.hStream)

    def _run(self, launch, handle):
        """The kernel may touch only the allocations that its parameters point into."""
        stream, parameters = self._submit(handle, launch.geometry.dependent), self._maps.for_the_emulator(launch)
        words = {word for (word,) in struct.iter_unpack("Q", parameters[: len(parameters) // 8 * 8]) if word >> 20}
        reached = [each for each in set(map(self.allocation_at, words)) if each]
        buffers = [
            emulator.Buffer(each.address, each.size_bytes, 0, True, each not in stream.being_written)
            for each in reached
        ]
        if finding := emulator.run(launch.function.entry(), launch.geometry, parameters, buffers):
            raise Finding(f"{launch.function.name}: {finding}")
        for allocation, buffer in zip(reached, buffers, strict=True):
            if buffer.read or buffer.written:
                action = f"{launch.function.name} {'writes' if buffer.written else 'reads'}"
                self._touch(stream, allocation.address, 0, bool(buffer.written), action)
            if buffer.written:
                stream.being_written.add(allocation)
        stream.time_us += self.duration_us(launch)
        self.launches.append(launch)

    # ---- Graphs ----

    def _add_node(self, graph, after, work):
        require(all(int(each) in graph.work for each in after), "INVALID_VALUE")
        node = self._new(real.CUgraphNode, graph)
        graph.work[int(node)], graph.after[int(node)] = work, {*map(int, after)}
        return node

    def _node_launch(self, parameters):
        return Launch.of(self._get(parameters.func, Function), parameters, parameters.kernelParams)

    def cuGraphCreate(self, flags):
        return self._new(real.CUgraph, Graph())

    def cuGraphDestroy(self, handle):
        graph = self._get(handle, Graph)
        for each in (handle, *graph.work):
            self._destroy(each, Graph)

    def cuGraphAddKernelNode(self, graph, after, count, parameters):
        return self._add_node(self._get(graph, Graph), after[:count], self._node_launch(parameters))

    def cuGraphAddEventRecordNode(self, graph, after, count, event):
        return self._add_node(self._get(graph, Graph), after[:count], self._get(event, Event))

    def cuGraphAddDependencies(self, handle, first, then, edges, count):
        require(self.machine.driver >= 12030, "CALL_REQUIRES_NEWER_DRIVER")
        graph = self._get(handle, Graph)
        for a, b, edge in zip(map(int, first[:count]), map(int, then), edges, strict=False):
            require(a in graph.work and b in graph.work and a not in graph.after[b], "INVALID_VALUE")
            graph.after[b].add(a)
            if edge.type:
                between_kernels = isinstance(graph.work[a], Launch) and isinstance(graph.work[b], Launch)
                require(between_kernels and edge.from_port and not edge.to_port, "INVALID_VALUE")
                graph.work[b] = graph.work[b].programmatic()

    def cuGraphKernelNodeSetAttribute(self, node, attribute, value):
        require(attribute.name.endswith("CLUSTER_DIMENSION"), "INVALID_VALUE")
        work = self._get(node, Graph).work
        work[int(node)] = work[int(node)].in_clusters(value.clusterDim, self.machine)

    def cuGraphInstantiate(self, handle, flags):
        """The latest node that is ready runs first, so that a missing dependency changes the result."""
        graph, ordered = self._get(handle, Graph), {}
        while waiting := [node for node in graph.work if node not in ordered]:
            node = next(node for node in reversed(waiting) if graph.after[node] <= ordered.keys())
            ordered[node] = graph.work[node]
        return self._new(real.CUgraphExec, ordered)

    def cuGraphExecDestroy(self, executable):
        self._destroy(executable, dict)

    def cuGraphExecKernelNodeSetParams(self, executable, node, parameters):
        work, new = self._get(executable, dict), self._node_launch(parameters)
        self._get(node, Graph)  # the original graph must still exist
        require(isinstance(old := work.get(int(node)), Launch), "INVALID_VALUE")
        attributes = {"cluster": old.geometry.cluster, "dependent": old.geometry.dependent}
        work[int(node)] = replace(new, geometry=new.geometry._replace(**attributes))

    def cuGraphLaunch(self, executable, stream):
        self._submit(stream)
        for work in list(self._get(executable, dict).values()):
            if isinstance(work, Event):
                self._record(work, self._submit(stream))
            else:
                self._run(work, stream)
