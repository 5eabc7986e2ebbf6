"""ATen's LSTM, GRU and plain recurrent layers, as ONNX's."""

from collections.abc import Sequence
from typing import Any

from convsmith.errors import Unsupported
from convsmith.frontends.torch_operators import Scope, Translation
from convsmith.ops.trace_network import Traced


def _layers(operator: str, gates: Sequence[int], activation: str = "", **attributes: Any) -> Translation:
    """`gates` has the place in PyTorch's weights of each of ONNX's gates."""

    def reordered(s: Scope, weight: Traced) -> Traced:
        parts = weight.reshape(len(gates), weight.shape[0] // len(gates), *weight.shape[1:])
        return s("Concat", *(parts[gate] for gate in gates), axis=0)[None]

    def translation(s: Scope, x: Traced, state: Any, weights: Any, has_biases: Any, *rest: Any) -> list[Traced]:
        if not isinstance(has_biases, bool):
            raise Unsupported("on a packed sequence")
        layers, dropout, trains, bidirectional, batch_first = rest
        states, count, each = state if isinstance(state, list) else [state], 1 + bidirectional, 2 + 2 * has_biases
        if len(weights) != layers * count * each:
            raise Unsupported("with proj_size")
        if dropout and trains:
            raise Unsupported("with dropout")
        named = {**attributes, "direction": "bidirectional" if bidirectional else "forward"}
        named |= {"activations": [activation] * count} if activation else {}
        x, finals = x.permute(1, 0, 2) if batch_first else x, []
        for layer in range(layers):
            own = weights[layer * count * each : (layer + 1) * count * each]
            w, r, *biases = (s("Concat", *(reordered(s, one) for one in own[n::each]), axis=0) for n in range(each))
            b = s("Concat", *biases, axis=1) if biases else None
            starts = [one[layer * count : (layer + 1) * count] for one in states]
            y, *ends = s.several(operator, 1 + len(states), x, w, r, b, None, *starts, **named)
            x = y.permute(0, 2, 1, 3).flatten(2)
            finals.append(ends)
        return [x.permute(1, 0, 2) if batch_first else x, *(s("Concat", *c, axis=0) for c in zip(*finals, strict=True))]

    return translation


RECURRENT = {
    "lstm": _layers("LSTM", (0, 3, 1, 2)),
    "gru": _layers("GRU", (1, 0, 2), linear_before_reset=1),
    "rnn_tanh": _layers("RNN", (0,), "Tanh"),
    "rnn_relu": _layers("RNN", (0,), "Relu"),
}
