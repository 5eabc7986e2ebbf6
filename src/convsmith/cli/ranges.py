"""The flags that give ranges of sizes, as trtexec's do."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import typer

from convsmith.cli.inputs import shapes_in
from convsmith.engine.dims import Dim
from convsmith.errors import InvalidProblem
from convsmith.graph.model import Port

MinShapes = Annotated[str | None, typer.Option(help="With --max-shapes: build once for all shapes from these on.")]
OptShapes = Annotated[str | None, typer.Option(help="The shapes within that range that matter most.")]
MaxShapes = Annotated[str | None, typer.Option(help="The largest shapes. These are written as --in-shapes is.")]
ShapeSteps = Annotated[
    str | None, typer.Option(help="The step of each size, such as 1x1x32x32 for a network that halves its sides.")
]
_FLAGS = ("--min-shapes", "--opt-shapes", "--max-shapes", "--shape-steps")


class RangeFlags(NamedTuple):
    least: str | None = None
    opt: str | None = None
    most: str | None = None
    steps: str | None = None

    def shapes(self, ports: Sequence[Port]) -> dict[str, list[int | Dim]]:
        """As `compile` takes them. Axes that have one name in the model get one Dim."""
        given = [
            shapes_in(text, ports, flag) if text else [None] * len(ports)
            for flag, text in zip(_FLAGS, self, strict=True)
        ]
        shapes = {}
        for port, least, opt, most, steps in zip(ports, *given, strict=True):
            if least is opt is most is steps is None:
                continue
            if least is None or most is None:
                raise InvalidProblem(f"a range for the input {port.name!r} needs both --min-shapes and --max-shapes")
            labels = (None,) * len(least) if port.shape is None else port.shape
            for flag, shape in zip(_FLAGS, (least, opt, most, steps), strict=True):
                fixed = [] if shape is steps else zip(labels, shape or labels, strict=False)
                if len(shape or labels) != len(labels) or any(isinstance(a, int) and a != b for a, b in fixed):
                    raise InvalidProblem(f"{flag} has {shape}, but the model takes {port}")
            shapes[port.name] = [
                label
                if isinstance(label, int)
                else Dim(
                    label or f"{port.name}[{axis}]",
                    min=least[axis],
                    max=most[axis],
                    opt=opt[axis] if opt else None,
                    step=steps[axis] if steps else 1,
                )
                for axis, label in enumerate(labels)
            ]
        return shapes
