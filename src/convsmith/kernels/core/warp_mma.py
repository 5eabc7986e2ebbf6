"""The host side of warp_mma.cuh: what a GPU's tensor cores can do with a problem's type and math mode."""

from convsmith.kernels.codegen.source import Code, Constants
from convsmith.spec.conv import ConvProblem
from convsmith.spec.dtype import DType
from convsmith.spec.target import Feature, Target

K_BLOCK_BYTES = 32  # along the reduction, in one instruction of any type


def why_unsupported(problem: ConvProblem, target: Target) -> str | None:
    dtype = problem.input.dtype
    if dtype is DType.float64:
        return "its tensor cores would round float64"
    if dtype in (DType.bfloat16, DType.float32) and not target.has(Feature.MMA_K16):
        return f"the tensor cores of {target.arch} do not take {dtype}"
    if dtype is DType.float32 and problem.precision == "full":
        return "its tensor cores would round float32, which takes precision='tf32x3' or 'tf32'"
    return None


def precision(problem: ConvProblem, by_warpgroups: bool = False) -> str:
    """The math mode that is used. float16 accumulators gain wgmma nothing, and are too inexact for wgrad."""
    in_full = problem.precision == "half" and (by_warpgroups or problem.direction == "wgrad")
    return "full" if in_full else problem.precision


def k_block(problem: ConvProblem) -> int:
    return K_BLOCK_BYTES // problem.input.dtype.size_bytes


def instruction_bytes(target: Target) -> int:
    """The K of one mma.sync."""
    return K_BLOCK_BYTES if target.has(Feature.MMA_K16) else K_BLOCK_BYTES // 2


def converts(problem: ConvProblem, target: Target) -> bool:
    """Whether mma.sync gets float8 as float16."""
    return problem.input.dtype is DType.float8_e4m3fn and not target.has(Feature.MMA_FP8)


def passes(problem: ConvProblem, target: Target, by_warpgroups: bool = False) -> int:
    """The time of a k-block, relative to one of float16."""
    return 3 if problem.precision == "tf32x3" else 2 if converts(problem, target) and not by_warpgroups else 1


def preparation(problem: ConvProblem, target: Target) -> int:
    """The instructions that convert each word of a fragment on its way into mma.sync."""
    if converts(problem, target):
        return 3 if target.has(Feature.PDL) else 14
    return {"tf32": 1 if target.has(Feature.PDL) else 2, "tf32x3": 4}.get(problem.precision, 0)


def constants(problem: ConvProblem, target: Target) -> Constants:

    return {
        "PRECISION": Code(f"Precision::{precision(problem)}"),
        "MMA_BYTES": instruction_bytes(target),
        "MMA_FP8": target.has(Feature.MMA_FP8),
    }
