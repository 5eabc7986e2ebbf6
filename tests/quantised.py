"""ONNX Runtime as the quantiser, and as the judge of what a quantised model gives."""

import onnx
import onnxruntime
from onnxruntime import quantization


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, batches):
        self._batches = iter(batches)

    def get_next(self):
        return next(self._batches, None)


def quantised_by_onnx_runtime(model, batches, folder, form="QDQ", activations="QInt8", weights="QInt8", **more):
    source, result = folder / "float.onnx", folder / "quantised.onnx"
    onnx.save(model, source)
    quantization.quantize_static(
        source,
        result,
        _Reader({model.graph.input[0].name: batch} for batch in batches),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType[activations],
        weight_type=quantization.QuantType[weights],
        **more,
    )
    return onnx.load(result)


def by_onnx_runtime(model, *arrays):
    """Without its rewrites: on x86 without VNNI, its fused kernels saturate pairs of products."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return session.run(None, {port.name: array for port, array in zip(session.get_inputs(), arrays, strict=True)})
