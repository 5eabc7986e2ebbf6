"""Seeded random chains, to which the cost models of the two chain families are fitted."""

import random
from typing import NamedTuple

from convsmith.spec.conv import Axis, FpropProblem
from convsmith.spec.dtype import DType
from convsmith.spec.expression import ACCUMULATOR, OPERAND, Expression, Instruction
from convsmith.spec.fused import FusedProblem, Prologue
from convsmith.spec.tensor import TensorSpec, channels_last

_COUNT = 40


class Block(NamedTuple):
    roles: str  # of leading dense layer, expansion, depthwise layer and projection, by their first letters
    batch: int
    side: int
    channels: int
    hidden: int
    taps: int
    stride: int
    activation: str
    residual: str = ""  # the role of the layer that adds one; if that is the expansion, its result is stored too

    @property
    def name(self) -> str:
        return "-".join(map(str, filter(None, self)))

    def problem(self, dtype: DType) -> FusedProblem:
        def dense(*shape: int, dtype: DType = dtype) -> TensorSpec:
            return TensorSpec.dense(shape, dtype, channels_last(4)).canonical()

        x, layers = dense(self.batch, self.channels if "e" in self.roles else self.hidden, self.side, self.side), []
        for role in self.roles:
            filters, groups = self.channels if role in "lp" else self.hidden, self.hidden if role == "d" else 1
            pad = self.taps // 2
            axis = Axis(x.shape[2], self.taps, self.stride, 1, pad, pad) if role in "ld" else Axis(x.shape[2], 1)
            y = dense(self.batch, filters, axis.outputs, axis.outputs)
            bias, steps = TensorSpec(y.shape, (0, 1, 0, 0), DType.float32), [Instruction(ACCUMULATOR)]
            steps += [Instruction(OPERAND, (0,)), Instruction("add", (0, 1))] if role == self.residual else []
            steps += [] if role == "p" else [Instruction(self.activation, (len(steps) - 1,))]
            layers.append(
                FpropProblem(
                    x,
                    y,
                    (axis, axis),
                    groups,
                    weight=dense(filters, x.shape[1] // groups, axis.taps, axis.taps),
                    epilogue=Expression(tuple(steps)).after_bias(),
                    operands=(bias, y) if role == self.residual else (bias,),
                    fixed_weight=True,
                )
            )
            x = y
        if self.roles == "p":  # a projection alone runs as a chain only behind a gate
            product = (Instruction(ACCUMULATOR), Instruction(OPERAND, (0,)), Instruction("multiply", (0, 1)))
            gate = TensorSpec(layers[0].input.shape, (self.hidden, 1, 0, 0), dtype).canonical()
            return FusedProblem(layers[0], Prologue(Expression(product), (gate,)))
        stores_hidden = self.residual == "e" and "p" in self.roles
        return FusedProblem(layers[-1], earlier=tuple(layers[:-1]), fixed_operands=True, stores_hidden=stores_hidden)


def _blocks(seed: int) -> list[Block]:
    """Larger images have fewer channels, as in real networks."""
    pick, blocks = random.Random(seed).choice, []
    for roles in ("edp", "ed", "dp", "ep", "edp") * (_COUNT // 5):
        side = pick([10, 13, 20, 26, 40, 48, 64, 80, 96])
        channels = 8 * pick(range(2, min(320 // side + 3, 9)))
        window = (pick([3, 3, 3, 5]) if channels <= 40 or roles == "ed" else 3, pick([1, 1, 2]))
        activation = pick(["relu", "relu6", "rough_silu", "gelu" if roles == "ep" else "hardswish"])
        blocks.append(
            Block(roles, pick([1, 1, 4, 16, 64]), side, channels, channels * pick([3, 4, 6]), *window, activation)
        )
    return blocks


def _pairs(seed: int) -> list[Block]:
    """MLPs, and the two layers around the sum of a bottleneck block."""
    pick, blocks = random.Random(seed).choice, []
    for residual in "pe" * (_COUNT // 4):
        side, channels = pick([(80, 48), (64, 64), (60, 80), (48, 96), (40, 128), (32, 160), (24, 192), (16, 256)])
        activation = pick(["gelu", "gelu", "rough_silu", "relu"]) if residual == "p" else "relu"
        hidden = channels * pick([2, 4, 4])
        blocks.append(Block("ep", pick([1, 4, 16, 24, 48]), side, channels, hidden, 1, 1, activation, residual))
    return blocks


def _led(seed: int) -> list[Block]:
    """A bottleneck block from its 3x3 layer on, with or without the next block's first layer."""
    pick, blocks = random.Random(seed).choice, []
    for roles in ("lep", "lep", "le") * (_COUNT // 6):
        side, channels = pick([(80, 48), (64, 64), (48, 64), (40, 96), (32, 128), (24, 128), (20, 192), (16, 256)])
        blocks.append(
            Block(roles, pick([1, 4, 16, 24, 48]), side, channels, channels * pick([2, 4, 4]), 3, 1, "relu", "e")
        )
    return blocks


def _gated(seed: int) -> list[Block]:
    """The two halves of an inverted residual block, on either side of its gate."""
    pick, blocks = random.Random(seed).choice, []
    for roles in ("ed", "p") * (_COUNT // 2):
        side = pick([20, 26, 40, 48, 64, 80, 96, 128])
        channels = 8 * pick(range(2, min(240 // side + 3, 8)))
        hidden = channels * pick([3, 4, 6] if roles == "ed" else [1, 2, 4, 6])
        window = (pick([3, 5]), pick([1, 2])) if roles == "ed" else (1, 1)
        activation, residual = (pick(["rough_silu", "hardswish"]), "") if roles == "ed" else ("", pick(["", "p"]))
        blocks.append(Block(roles, pick([2, 8, 16, 24, 48]), side, channels, hidden, *window, activation, residual))
    return blocks


def _wide(seed: int) -> list[Block]:
    """A network's late blocks, where a chain only just wins or loses."""
    pick, blocks = random.Random(seed).choice, []
    for roles in ("ed", "p", "ed", "edp") * (_COUNT // 4):
        side, channels = pick([8, 10, 12, 15, 16, 19]), 8 * pick(range(6, 10 if roles == "edp" else 16))
        window = (1, 1) if roles == "p" else (pick([3, 3, 5]) if roles == "ed" else 3, pick([1, 1, 2]))
        activation = pick(["relu6", "rough_silu", "hardswish"])
        blocks.append(
            Block(roles, pick([1, 4, 24, 48]), side, channels, channels * pick([3, 4, 6]), *window, activation)
        )
    return blocks


CHAIN_SUITES = {
    "led": _led(0),
    "other-led": _led(1),
    "chains": _blocks(0),
    "other-chains": _blocks(1),
    "gated": _gated(0),
    "other-gated": _gated(1),
    "other-wide": _wide(0),
    "pairs": _pairs(0),
    "other-pairs": _pairs(1),
}
