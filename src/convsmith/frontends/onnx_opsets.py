"""Restates the nodes of older opsets in the terms of the newest. An input that was once an attribute needs no help."""

from convsmith.graph.operation import Operation

_BROADCASTERS = ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater", "Gemm")


def upgraded(operation: Operation, opset: int) -> list[Operation]:
    operator, name, inputs, outputs, given = operation
    attributes, inputs, before = dict(given), list(inputs), []
    if opset < 7:
        attributes.pop("is_test", None)  # exporters left it at its default, which no runtime heeded
        attributes.pop("consumed_inputs", None)
        if operator in _BROADCASTERS and attributes.pop("broadcast", 0) and "axis" in attributes and len(inputs) == 2:
            aligned = f"{name} {outputs} aligned"
            before.append(Operation("AlignAt", name, inputs[::-1], [aligned], {"axis": attributes.pop("axis")}))
            inputs[1] = aligned
        if operator == "PRelu":
            attributes["by_channel"] = 1
    if operator in ("Softmax", "LogSoftmax") and opset < 13:
        attributes = {"axis": 1, **attributes, "flattens": 1}
    elif operator == "Upsample" or (operator == "Resize" and opset < 11):
        operator, inputs = "Resize", ([inputs[0], "", *inputs[1:]] if len(inputs) > 1 else list(inputs))
        if "height_scale" in attributes:
            attributes["scales"] = [1, 1, attributes.pop("height_scale"), attributes.pop("width_scale", 1)]
        attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "legacy"}
        attributes["mode"] = str(attributes.get("mode", "nearest")).removeprefix("bi")
    elif operator == "RoiAlign" and opset < 16:
        attributes["coordinate_transformation_mode"] = "output_half_pixel"
    elif operator == "Range":
        inputs += inputs[:1]
    return [*before, Operation(operator, name, inputs, outputs, attributes)]
