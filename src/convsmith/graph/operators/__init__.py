"""The operators of a model. They have ONNX's names and, but for a few of our own, the meaning of its newest opset."""

from convsmith.graph.operators import (
    arithmetic,
    attention,
    indexing,
    norms,
    pooling,
    products,
    quantisation,
    reductions,
    resize,
    shapes,
)
from convsmith.graph.operators.table import OPERATORS

__all__ = [
    "OPERATORS",
    "arithmetic",
    "attention",
    "indexing",
    "norms",
    "pooling",
    "products",
    "quantisation",
    "reductions",
    "resize",
    "shapes",
]
