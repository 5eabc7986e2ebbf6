"""The flags that describe one layer, which `conv`, `explain` and `source` share."""

import inspect
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from typing import Annotated, Any

import typer

import convsmith as cs
from convsmith.ops.directions import CONVOLUTION, OPERATORS, Settings
from convsmith.runtime.arrays.symbol import Symbol
from convsmith.spec.conv import DIRECTIONS
from convsmith.spec.tensor import dense_strides

_SHAPE_HELP = "in the layout's axis order, such as {}; three sizes make it 1-D, and five 3-D."
TYPES_HELP = "float16, bfloat16, float32, float64, int8, uint8 or float8_e4m3fn."
Precision = Annotated[str, typer.Option(help="The math mode: full, or the faster tf32, tf32x3 or half.")]
Direction = Annotated[str, typer.Option(help="fprop, or the gradient of the input (dgrad) or of the weight (wgrad).")]


def direction_named(text: str) -> str:
    if text.lower() not in DIRECTIONS:
        raise cs.InvalidProblem(f"--direction is {text!r}; it must be one of {', '.join(DIRECTIONS)}")
    return text.lower()


def integers(flag: str, text: str, example: str) -> tuple[int, ...]:
    parts = re.split(r"\s*[xX\u00d7,_]\s*", text.strip().strip("()[]").strip())
    if not all(re.fullmatch(r"-?[0-9]{1,18}", part) for part in parts):
        raise cs.InvalidProblem(f"{flag} is {text!r}; it must be whole numbers such as {example}")
    return tuple(map(int, parts))


def _pin(text: str) -> tuple[str, int | str | bool]:
    field, equals, value = (part.strip() for part in text.partition("="))
    if not (field and equals and value):
        raise cs.InvalidProblem(f"--config is {text!r}; it must be a choice and its value, such as split_k=4")
    return field, int(value) if re.fullmatch("[0-9]{1,18}", value) else {"true": True, "false": False}.get(
        value.lower(), value
    )


@dataclass(frozen=True)
class LayerFlags:
    input: Annotated[str, typer.Argument(help=f"The input's shape, {_SHAPE_HELP.format('1x3x224x224')}")]
    weight: Annotated[str, typer.Argument(help=f"The weight's shape, {_SHAPE_HELP.format('64x3x7x7')}")]
    stride: Annotated[str, typer.Option(help="One number, or one for each axis, such as H,W.")] = "1"
    padding: Annotated[
        str, typer.Option(help="One number; one for each axis; two for each, as TOP,BOTTOM,LEFT,RIGHT; same; or valid.")
    ] = "0"
    dilation: Annotated[str, typer.Option(help="One number, or one for each axis, such as H,W.")] = "1"
    groups: Annotated[int, typer.Option(help="How many groups the channels form.")] = 1
    padding_mode: Annotated[str, typer.Option(help="zeros, reflect, replicate or circular.")] = "zeros"
    layout: Annotated[str, typer.Option(help="The order of the axes: NCHW or NHWC; in 3-D also NCDHW or NDHWC.")] = (
        "NCHW"
    )
    channels_last: Annotated[bool, typer.Option("--channels-last", help="Store NCHW shapes channels-last.")] = False
    flip: Annotated[bool, typer.Option("--flip", help="True convolution, not correlation.")] = False
    bias: Annotated[bool, typer.Option("--bias", help="Add a bias.")] = False
    epilogue: Annotated[str | None, typer.Option(help="An activation, such as relu.")] = None
    dtype: Annotated[str, typer.Option(help=TYPES_HELP)] = "float32"
    out_dtype: Annotated[str | None, typer.Option(help="The result's type; by default conv2d's.")] = None
    precision: Precision = "full"
    device: Annotated[str | None, typer.Option(help="auto, cuda, cuda:N, cpu or emulator.")] = None
    arch: Annotated[str | None, typer.Option(help="Build for this GPU, such as sm_75.")] = None
    tune: Annotated[str | None, typer.Option(help="off, estimate, quick or full.")] = None
    family: Annotated[str | None, typer.Option(help="Force a kernel family, such as mma.")] = None
    config: Annotated[list[str] | None, typer.Option(help="Pin a choice, such as split_k=4. May be repeated.")] = None
    direction: Direction = "fprop"

    def options(self) -> AbstractContextManager[None]:
        given: dict[str, Any] = {name: getattr(self, name) for name in ("device", "arch", "tune", "family")}
        return cs.options(config=dict(map(_pin, self.config or ())), **{k: v for k, v in given.items() if v})

    def _symbol(self, shape: tuple[int, ...], dims: int) -> Symbol:
        order = list(range(len(shape)))
        if self.channels_last and not self.layout.upper().endswith("C") and len(shape) > dims:
            order.append(order.pop(-1 - dims))
        return cs.symbol(shape, self.dtype, dense_strides(shape, order))

    def call(self) -> tuple[Callable[..., Any], list[Any], dict[str, Any]]:
        """The operator, its leading arguments with symbols for arrays, and its keywords."""
        direction = direction_named(self.direction)
        shapes = [integers("INPUT", self.input, "1x3x224x224"), integers("WEIGHT", self.weight, "64x3x7x7")]
        dims = {3: 1, 5: 3}.get(len(shapes[1]), 2)
        (x, weight), keywords = (self._symbol(shape, dims) for shape in shapes), self._keywords(dims)
        if direction == "fprop":
            bias = [cs.symbol(shapes[1][:1], "int32" if x.spec.dtype.is_integer else self.dtype)] if self.bias else []
            return getattr(cs, f"conv{dims}d"), [x, weight, *bias], keywords
        if self.bias:
            raise cs.InvalidProblem(f"--bias is for fprop; {direction} has none")
        settings = Settings(dims, **{name: value for name, value in keywords.items() if name != "epilogue"})
        frame = OPERATORS[CONVOLUTION].frame(settings, {"input": x.spec, "weight": weight.spec})
        gradient = self._symbol(tuple(frame.shape[axis] for axis in frame.layouts[2].axes), dims)
        if direction == "dgrad":
            return getattr(cs, f"conv{dims}d_input"), [x.shape, weight, gradient], keywords
        return getattr(cs, f"conv{dims}d_weight"), [x, weight.shape, gradient], keywords

    def _keywords(self, dims: int) -> dict[str, Any]:
        padding: Any = self.padding.lower()
        if padding not in ("same", "valid"):
            padding = integers("--padding", padding, "1 or 1,2; or same")
            if len(padding) == 2 * dims:
                padding = tuple(zip(padding[::2], padding[1::2], strict=True))
        keywords: dict[str, Any] = {
            name: integers(f"--{name}", getattr(self, name), "2 or 2,1") for name in ("stride", "dilation")
        }
        passed = ("groups", "padding_mode", "flip", "epilogue", "precision", "out_dtype")
        layout = self.layout.upper()
        layout = {"NCHW": "NCDHW", "NHWC": "NDHWC"}.get(layout, layout) if dims == 3 else layout
        return keywords | {"padding": padding, "layout": layout, **{n: getattr(self, n) for n in passed}}


def with_layer_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Spread a command's first parameter, a LayerFlags, into flags that Typer can see."""

    def spread(**given: Any) -> None:
        flags = LayerFlags(**{field.name: given.pop(field.name) for field in fields(LayerFlags)})
        with flags.options():
            command(flags, **given)

    own = list(inspect.signature(command).parameters.values())[1:]
    parameters = [*inspect.signature(LayerFlags).parameters.values(), *own]
    spread.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    spread.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    spread.__name__, spread.__doc__ = command.__name__, command.__doc__
    return spread
