"""CUDA graphs of launches.

They are built node by node. A stream capture would be voided by any thread that waits for the whole device meanwhile.
"""

from collections.abc import Sequence
from contextlib import ExitStack

from convsmith.errors import DeviceError
from convsmith.runtime.driver import api, cu
from convsmith.runtime.driver_calls import Event, GraphExec, GraphNode
from convsmith.runtime.gpu import Gpu
from convsmith.runtime.launch import BoundKernel


class Graph:
    """A node runs after the one that was added before it, or after those given to `follow` since then.

    Every method needs the GPU's context to be current.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._handle, self._releases = gpu, cu.cuGraphCreate(0), ExitStack()
        self._releases.callback(cu.cuGraphDestroy, self._handle)
        gpu.when_collected(self, self._releases.close)
        self._executable: GraphExec | None = None
        self._last: list[GraphNode] = []
        self._ends_in_kernel = False

    def add_kernel(self, kernel: BoundKernel, addresses: Sequence[int], scalars: Sequence[float]) -> GraphNode:
        types, programmatic = api(), kernel.uses_pdl and self._ends_in_kernel
        after, parameters = [] if programmatic else self._last, kernel.node_parameters(addresses, scalars)
        try:
            node = cu.cuGraphAddKernelNode(self._handle, after, len(after), parameters)
        except DeviceError as error:
            raise DeviceError(f"the launch of {kernel.name} was refused: {error}") from None
        if kernel.cluster != (1, 1, 1):
            value = types.CUkernelNodeAttrValue()
            value.clusterDim.x, value.clusterDim.y, value.clusterDim.z = kernel.cluster
            cu.cuGraphKernelNodeSetAttribute(
                node, types.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, value
            )
        if programmatic:  # the edge that capturing a programmatic dependent launch would make
            edge, count = types.CUgraphEdgeData(), len(self._last)
            edge.from_port = types.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
            edge.type = types.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC.value
            cu.cuGraphAddDependencies(self._handle, self._last, [node] * count, [edge] * count, count)
        self._last, self._ends_in_kernel = [node], True
        return node

    def follow(self, kernels: Sequence[GraphNode]) -> None:
        self._last, self._ends_in_kernel = list(kernels), bool(kernels)

    def end_overlap(self) -> None:
        """The next kernel starts only when the last has ended, as it would after another library's kernel."""
        self._ends_in_kernel = False

    def add_event(self, event: Event) -> None:
        self._last = [cu.cuGraphAddEventRecordNode(self._handle, self._last, len(self._last), event)]
        self._ends_in_kernel = False

    def update(self, node: GraphNode, kernel: BoundKernel, addresses: Sequence[int], scalars: Sequence[float]) -> None:
        """Give a kernel's node other arguments, for the launches from now on."""
        cu.cuGraphExecKernelNodeSetParams(self._instantiated(), node, kernel.node_parameters(addresses, scalars))

    def launch(self, stream: int) -> None:
        """No node may be added afterwards."""
        cu.cuGraphLaunch(self._instantiated(), stream)

    def _instantiated(self) -> GraphExec:
        if self._executable is None:
            with self._gpu.beside_any_capture():
                self._executable = cu.cuGraphInstantiate(self._handle, 0)
            self._releases.callback(cu.cuGraphExecDestroy, self._executable)
        return self._executable


def last_captured(stream: int) -> list[GraphNode]:
    """Returns the nodes that the next launch into this stream's capture would follow."""
    *_, nodes, _, count = cu.cuStreamGetCaptureInfo(stream)
    return list(nodes[:count])


def follow_in_capture(stream: int, nodes: Sequence[GraphNode]) -> None:
    """Makes the next launch into this stream's capture follow these nodes, and no others."""
    replacing = api().CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES.value
    cu.cuStreamUpdateCaptureDependencies(stream, list(nodes), None, len(nodes), replacing)
