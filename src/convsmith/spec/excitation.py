"""A squeeze-and-excitation block as one problem. Only GPUs run it; the CPU runs its steps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from convsmith.spec.conv import FIRST_OPERAND, INPUT, OUTPUT, WEIGHT, FpropProblem
from convsmith.spec.elementwise import InNetwork
from convsmith.spec.expression import Expression
from convsmith.spec.fused import FusedProblem
from convsmith.spec.tensor import TensorSpec


@dataclass(frozen=True)
class ExcitationProblem(InNetwork):
    """The gate's two layers take the mean of each channel of an image, and their results then scale that image.

    The tensors are numbered as the gate's are, with the image and the result in place of its input and output. The
    scalars are those of the gate, then those of the mean, and then those of the gating.

    A `depthwise` layer may make the image, which is then never stored. Its input takes the image's place among the
    tensors, and its weight, its operands and its scalars come last.
    """

    image: TensorSpec  # dense and channels-last, as the result is
    result: TensorSpec
    gate: FusedProblem
    mean: Expression  # its accumulator stands for a channel's sum
    gating: Expression  # its accumulator stands for an element of the image, and its one operand is the gate
    depthwise: FpropProblem | None = None

    kind = "excitation"
    written = (OUTPUT,)

    def __str__(self) -> str:
        sides = "x".join(map(str, self.image.shape))
        block = f"squeeze and excitation of {sides} {self.image.dtype} through {self.gate.conv.c} values"
        return f"{self.depthwise}, then {block}" if self.depthwise else block

    @property
    def pixels(self) -> int:
        """Counts the pixels of one image."""
        return self.image.shape[2]

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        own, layer = self.gate.tensors, self.depthwise
        further = (layer.weight, *layer.operands) if layer else ()
        return (layer.input if layer else self.image, own[WEIGHT], self.result, *own[FIRST_OPERAND:], *further)

    def subject(self) -> dict[str, Any]:
        subject = self.gate.subject() | {"mean": self.mean.as_lists(), "gating": self.gating.as_lists()}
        return subject | ({"depthwise": self.depthwise.subject()} if self.depthwise else {})

    def with_tensors(self, tensors: Sequence[TensorSpec]) -> Self:
        own = self.gate.tensors
        gate = self.gate.with_tensors([own[INPUT], tensors[WEIGHT], own[OUTPUT], *tensors[FIRST_OPERAND : len(own)]])
        if not (layer := self.depthwise):
            return replace(self, image=tensors[INPUT], result=tensors[OUTPUT], gate=gate)
        weight, *operands = tensors[len(own) :]
        layer = layer.with_tensors([tensors[INPUT], weight, layer.output, *operands])
        return replace(self, result=tensors[OUTPUT], gate=gate, depthwise=layer)
