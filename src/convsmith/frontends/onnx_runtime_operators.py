"""The operators of its own that ONNX Runtime's quantiser writes, restated as float operators on dequantised inputs."""

from collections.abc import Sequence

from convsmith.errors import ModelError, Unsupported
from convsmith.graph.operation import Operation

DOMAIN = "com.microsoft"
_ONE_INPUT = ("GlobalAveragePool", "AveragePool", "Sigmoid", "LeakyRelu", "Softmax")
# Each operator's float counterpart, and how many of its inputs have a scale and a zero point. The result's come last.
_TWINS = {
    **{f"QLinear{name}": (name, 1) for name in _ONE_INPUT},
    **{"QLinearAdd": ("Add", 2), "QLinearMul": ("Mul", 2), "QGemm": ("Gemm", 2), "QLinearConcat": ("Concat", 0)},
}
KNOWN = (*_TWINS, "QuantizeLinear", "DequantizeLinear")


def restated(operation: Operation) -> list[Operation]:
    operator, name, inputs, outputs, given = operation
    if operator not in _TWINS:
        return [operation]
    (twin, count), attributes, operations = _TWINS[operator], dict(given), list[Operation]()
    if attributes.pop("channels_last", 0):
        raise Unsupported(f"{DOMAIN}.{operator} with channels_last")
    if twin == "Softmax" and attributes.pop("opset", 13) < 13:
        attributes["flattens"] = 1
    if twin == "Concat":  # the result's scale comes first
        inputs, count = [*inputs[2:], *inputs[:2]], (len(inputs) - 2) // 3
    if len(inputs) < 3 * count or len(outputs) != 1:
        raise ModelError(f"node {name!r} ({operator}) lacks an input, or has more than one output")

    def step(step_operator: str, step_inputs: Sequence[str], **step_attributes: object) -> str:
        result = f"{outputs[0]} step {len(operations)}"
        operations.append(Operation(step_operator, name, step_inputs, [result], step_attributes))
        return result

    axes = [1, 0 if attributes.get("transB") else 1] if twin == "Gemm" else [1] * count
    floats = [step("DequantizeLinear", inputs[3 * i : 3 * i + 3], axis=axis) for i, axis in enumerate(axes)]
    rest = inputs[3 * count :]
    if twin == "Gemm":  # an int32 bias, at the scale of the accumulators
        bias, *rest = rest or [""]
        floats += [step("Mul", [bias, step("Mul", [inputs[1], inputs[4]])])] if bias else []
        attributes["beta"] = attributes.get("alpha", 1.0)
    result = step(twin, floats, **attributes)
    if any(rest):
        step("QuantizeLinear", [result, *rest])
    return [*operations[:-1], operations[-1]._replace(outputs=outputs)]
