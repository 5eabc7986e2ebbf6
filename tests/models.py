"""Small ONNX models, written in ONNX's own text form."""

import numpy as np
import onnx
from onnx import numpy_helper


def onnx_model(text, opset=18, **weights):
    """`text` is a graph without its name. A weight that is given as a shape gets seeded random values."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "other": 1]> graph {text}')
    random = np.random.default_rng(0)
    for name, weight in weights.items():
        values = (
            random.uniform(-0.5, 0.5, weight).astype(np.float32) if isinstance(weight, tuple) else np.asarray(weight)
        )
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


def classifier(shape="n, 3, h, w"):
    return onnx_model(
        f"""(float[{shape}] image) => (float[n, 6] scores, float[n, 8, ?, ?] features) {{
            [first] c = Conv<pads = [1, 1, 1, 1]>(image, w, b)
            [act] features = Relu(c)
            p = GlobalAveragePool(features)
            f = Flatten(p)
            [last] scores = Gemm(f, m)
        }}""",
        w=(8, 3, 3, 3),
        b=(8,),
        m=(8, 6),
    )


def noise(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)
