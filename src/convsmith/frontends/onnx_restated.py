"""ONNX's operators that become several of ours. One whose size depends on values counts first, and then gathers."""

from convsmith.graph.operation import Operation

RESTATED = ("NonZero", "NonMaxSuppression", "Compress")


def restated(operation: Operation) -> list[Operation]:
    operator, name, inputs, outputs, attributes = operation

    def step(own: str, sources: list[str], *results: str, **given: object) -> Operation:
        return Operation(own, name, sources, results, given)

    def non_zero(source: str, result: str) -> list[Operation]:
        counts, total = f"{result} counts", f"{result} total"
        return [step("RunningCount", [source], counts, total), step("Compact", [source, counts, total], result)]

    if operator == "MaxPool" and len(outputs) == 2 and outputs[1]:
        indices = step("MaxPoolPlaces", [inputs[0], outputs[0]], outputs[1], window=dict(attributes), across_planes=1)
        return [operation._replace(outputs=outputs[:1]), indices]
    if operator not in RESTATED:
        return [operation]
    (result,), first = outputs, inputs[0]
    kept, places, none, is_kept = (f"{result} {what}" for what in ("kept", "places", "none", "is kept"))
    if operator == "NonZero":
        return non_zero(first, result)
    if operator == "Compress":
        return [*non_zero(inputs[1], places), step("Compressed", [first, places], result, **attributes)]
    return [
        step("Suppress", list(inputs), kept, **attributes),
        step("Number", [], none, value=-1, to="int64"),
        step("Greater", [kept, none], is_kept),
        *non_zero(is_kept, places),
        step("SelectedBoxes", [kept, places], result),
    ]
