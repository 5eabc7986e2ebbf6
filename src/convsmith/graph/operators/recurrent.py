"""RNN, GRU and LSTM, unrolled. The inputs of all the time steps are projected at once, and each step is one product."""

from collections.abc import Callable, Sequence
from typing import Any

from convsmith.errors import InvalidProblem, Unsupported
from convsmith.graph.operator_table import OPERATORS, chosen, operator
from convsmith.graph.operators.arithmetic import clip, less
from convsmith.graph.operators.products import linear
from convsmith.graph.tensor import Tensor, apply, concat

MAX_STEPS = 4096
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_USUAL_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_ARGUMENTS = {"LeakyRelu": 1, "ThresholdedRelu": 1, "Elu": 1, "HardSigmoid": 2}
_ARGUMENTS |= dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), 0)
Activation = Callable[[Tensor], Tensor]


def _parts(x: Tensor, count: int) -> list[Tensor]:
    return [x.slice(-1, n * x.shape[-1] // count, (n + 1) * x.shape[-1] // count) for n in range(count)]


def _at(x: Tensor, index: int) -> Tensor:
    return x.slice(0, index, index + 1).reshape(*x.shape[1:])


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float], limit: float | None
) -> list[Activation]:
    """Those that take an alpha or a beta use up the next of each."""
    numbers, made = {"alpha": iter(alphas), "beta": iter(betas)}, list[Activation]()
    for name in names:
        taken = list(numbers)[: chosen("an activation", name, _ARGUMENTS)]
        given = {key: value for key in taken if (value := next(numbers[key], None)) is not None}

        def activation(x: Tensor, name: str = name, given: dict[str, float] = given) -> Tensor:
            return OPERATORS[name].lower(x.builder, [x if limit is None else clip(x, -limit, limit)], given, 1)[0]

        made.append(activation)
    return made


def _rnn_step(
    x: Tensor, state: list[Tensor], weight: Tensor, bias: Any, f: Sequence[Activation], **_: Any
) -> list[Tensor]:
    return [f[0](linear(state[0], weight, bias) + x)]


def _gru_step(
    x: Tensor,
    state: list[Tensor],
    weight: Tensor,
    bias: Any,
    f: Sequence[Activation],
    linear_before_reset: int = 0,
    **_: Any,
) -> list[Tensor]:
    (h,), (xz, xr, xh), edge = state, _parts(x, 3), weight.shape[0] // 3 * 2

    def projected(source: Tensor, start: int, stop: int | None) -> Tensor:
        return linear(source, weight.slice(0, start, stop), bias and bias.slice(0, start, stop))

    hz, hr, *hh = _parts(projected(h, 0, None), 3) if linear_before_reset else _parts(projected(h, 0, edge), 2)
    update, reset = f[0](xz + hz), f[0](xr + hr)
    candidate = f[1](xh + (reset * hh[0] if hh else projected(reset * h, edge, None)))
    return [(-update + 1) * candidate + update * h]


def _lstm_step(
    x: Tensor,
    state: list[Tensor],
    weight: Tensor,
    bias: Any,
    f: Sequence[Activation],
    peepholes: Any,
    input_forget: int = 0,
    **_: Any,
) -> list[Tensor]:
    (h, c), peeps = state, peepholes and _parts(peepholes, 3)
    into, out, forget, cell = _parts(linear(h, weight, bias) + x, 4)
    into = f[0](into + peeps[0] * c if peeps else into)
    forget = -into + 1 if input_forget else f[0](forget + peeps[2] * c if peeps else forget)
    c = forget * c + into * f[1](cell)
    return [f[0](out + peeps[1] * c if peeps else out) * f[2](c), c]


def _register(name: str, gates: int, step: Callable[..., list[Tensor]]) -> None:
    @operator(name)
    def recurrent(
        x: Tensor,
        w: Tensor,
        r: Tensor,
        b: Tensor | None = None,
        sequence_lens: Tensor | None = None,
        initial_h: Tensor | None = None,
        initial_c: Tensor | None = None,
        p: Tensor | None = None,
        *,
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        activations: Sequence[str] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        input_forget: int = 0,
        layout: int = 0,
        linear_before_reset: int = 0,
        output_sequence: int = 0,
    ) -> list[Tensor]:
        reversals, hidden, usual = chosen("direction", direction, _DIRECTIONS), r.shape[-1], _USUAL_ACTIVATIONS[name]
        count, x = len(reversals), x.permute(1, 0, 2) if layout else x
        if (w.shape, r.shape) != tuple((count, gates * hidden, n) for n in (x.shape[2], hidden_size or hidden)):
            raise InvalidProblem(f"weights of shapes {w.shape} and {r.shape} do not suit an input of {x.shape}")
        if not 0 < (length := int(x.shape[0])) <= MAX_STEPS:
            raise Unsupported(f"it has {length} time steps; an engine unrolls from 1 to {MAX_STEPS}")
        functions = _activations(activations or usual * count, activation_alpha, activation_beta, clip)
        zeros = x.builder.constant(0, x.dtype).expand(count, x.shape[1], hidden)
        given = [zeros if s is None else s.permute(1, 0, 2) if layout else s for s in (initial_h, initial_c)]
        sequences, finals = [], []
        for index, is_reversed in enumerate(reversals):
            biases = _parts(_at(b, index), 2) if b else [None, None]
            projected, weight, outputs = linear(x, _at(w, index), biases[0]), _at(r, index), {}
            state = [_at(each, index) for each in given[: 2 if name == "LSTM" else 1]]
            rest = {
                "peepholes": p and _at(p, index),
                "input_forget": input_forget,
                "linear_before_reset": linear_before_reset,
            }
            for time in range(length)[:: -1 if is_reversed else 1]:
                new = step(_at(projected, time), state, weight, biases[1], functions[index * len(usual) :], **rest)
                output = new[0]
                if sequence_lens:
                    is_live = less(time, sequence_lens).reshape(-1, 1)
                    new = [apply("where", is_live, now, was) for now, was in zip(new, state, strict=True)]
                    output = apply("where", is_live, output, 0)
                state, outputs[time] = new, output.with_rank(4)
            sequences.append(concat([outputs[time] for time in range(length)], 0))
            finals.append([each.with_rank(3) for each in state])
        y, states = concat(sequences, 1), [concat(each, 0) for each in zip(*finals, strict=True)]
        return [y.permute(2, 0, 1, 3), *(each.permute(1, 0, 2) for each in states)] if layout else [y, *states]


_register("RNN", 1, _rnn_step)
_register("GRU", 3, _gru_step)
_register("LSTM", 4, _lstm_step)
