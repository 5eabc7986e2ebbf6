"""What mma.sync offers on a GPU."""

from convsmith.spec.dtype import DType
from convsmith.spec.target import Feature, Target


def obstacle(dtype: DType, target: Target) -> str | None:
    if dtype not in (DType.float16, DType.bfloat16):
        return f"its tensor cores take float16 and bfloat16, and would round {dtype}"
    if dtype is DType.bfloat16 and not target.has(Feature.MMA_K16):
        return f"the tensor cores of {target.arch} do not take bfloat16"
    return None


def depth(target: Target) -> int:
    """The terms of one instruction."""
    return 16 if target.has(Feature.MMA_K16) else 8
