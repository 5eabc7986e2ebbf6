"""Attention, with PyTorch's arguments and with ONNX's."""

import math
from typing import NamedTuple

import numpy as np

from convsmith.errors import InvalidProblem
from convsmith.graph.attention import attend, fits
from convsmith.graph.ir import Attend
from convsmith.graph.operator_table import chosen, operator
from convsmith.graph.operators.arithmetic import less
from convsmith.graph.operators.norms import softmax
from convsmith.graph.operators.products import stored_matmul
from convsmith.graph.tensor import Tensor, apply, concat
from convsmith.spec.attention import check_types, checked_shapes, default_scale
from convsmith.spec.dtype import DType


class _Stages(NamedTuple):
    """The scores on their way to the result, in the order of ONNX's `qk_matmul_output_mode`."""

    product: Tensor
    capped: Tensor
    masked: Tensor
    weights: Tensor


def _masked(scores: Tensor, mask: Tensor) -> Tensor:
    return apply("where", mask, scores, -math.inf) if mask.dtype is DType.bool else scores + mask


def _key_offsets(query: Tensor, key: Tensor) -> Tensor:
    """How far each key lies after each query."""
    rows, columns = (query.builder.constant(np.arange(each.shape[-2]), DType.int32) for each in (query, key))
    return columns - rows.reshape(query.shape[-2], 1)


def _stages(query: Tensor, key: Tensor, mask: Tensor | None, op: Attend, softcap: float) -> _Stages:
    transposed = key.upcast().permute(*range(key.rank - 2), -1, -2)
    product = stored_matmul(query.upcast() * op.scale, transposed)
    capped = apply("tanh", product / softcap) * softcap if softcap > 0 else product
    masked = capped if mask is None else _masked(capped, mask)
    masked = _masked(masked, less(_key_offsets(query, key), 1)) if op.causal else masked
    return _Stages(product, capped, masked, softmax(masked, zeroes=1))


def _attention(
    given: list[Tensor], is_causal: int, scale: float | None, grouped: int, softcap: float = 0, stage: int | None = None
) -> list[Tensor]:
    """The result, and if asked one stage of the scores. Whatever the kernels cannot do is spelled out."""
    shapes = checked_shapes([each.shape for each in given], bool(grouped))
    query, key, value, *masks = (each.reshape(*shape) for each, shape in zip(given, shapes.arguments, strict=True))
    query, key, value = (each.expand(*shapes.leading, 1, 1) for each in (query, key, value))
    op = Attend(default_scale(query.shape[-1]) if scale is None else scale, bool(is_causal))
    mask, is_fused = masks[0] if masks else None, fits(query, key, value) and softcap <= 0
    results = [attend(query, key, value, mask, op)] if is_fused else []
    if not is_fused or stage is not None:
        stages = _stages(query, key, mask, op, softcap)
        results = results or [stored_matmul(stages.weights.cast(value.dtype), value)]
        results += [] if stage is None else [stages[stage]]
    return [each.cast(query.dtype).reshape(*shapes.result[:-1], each.shape[-1]) for each in results]


@operator("ScaledDotProductAttention")
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    is_causal: int = 0,
    scale: float | None = None,
    enable_gqa: int = 0,
) -> Tensor:
    """Our own, with PyTorch's meaning."""
    given = [query, key, value, *([mask] if mask else [])]
    check_types([each.dtype for each in given])
    return _attention(given, is_causal, scale, enable_gqa)[0]


def _in_heads(x: Tensor, heads: int | None, attribute: str) -> Tensor:
    if x.rank == 4:
        return x
    if x.rank != 3 or not heads or heads < 0 or x.shape[2] % heads:
        raise InvalidProblem(
            f"an input has shape {x.shape}; it needs 4 axes, or 3 and a {attribute} that divides the last"
        )
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).permute(0, 2, 1, 3)


@operator("Attention")
def onnx_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    nonpad_kv_seqlen: Tensor | None = None,
    *,
    output_count: int,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Tensor]:
    """The softmax is float32 at least, whatever `softmax_precision` says."""
    if (past_key is None) != (past_value is None) or (past_key and nonpad_kv_seqlen):
        raise InvalidProblem("it needs both past_key and past_value or neither, and with them no nonpad_kv_seqlen")
    builder, has_heads = query.builder, query.rank == 4
    query = _in_heads(query, q_num_heads, "q_num_heads")
    key, value = (_in_heads(each, kv_num_heads, "kv_num_heads") for each in (key, value))
    if past_key and past_value:
        key, value = concat([past_key, key], 2), concat([past_value, value], 2)
    if mask and mask.rank and (missing := key.shape[2] - mask.shape[-1]) > 0:
        hidden = builder.constant(False if mask.dtype is DType.bool else -math.inf, mask.dtype)
        mask = concat([mask, hidden.expand(*mask.shape[:-1], missing)], -1)

    # Cached keys come before the first query's own.
    lengths, tests = nonpad_kv_seqlen and nonpad_kv_seqlen.reshape(-1, 1, 1, 1), []
    first_query = lengths - query.shape[2] if lengths else past_key.shape[2] if past_key else 0
    right_window_size = 0 if is_causal else right_window_size
    is_plainly_causal = right_window_size == 0 and first_query == 0
    if right_window_size >= 0 and not is_plainly_causal:
        tests.append(less(_key_offsets(query, key) - first_query, right_window_size + 1))
    if left_window_size >= 0:
        tests.append(less(-left_window_size - 1, _key_offsets(query, key) - first_query))
    if lengths:
        tests.append(less(builder.constant(np.arange(key.shape[2]), lengths.dtype), lengths))
    for visible in tests:
        mask = visible if mask is None else mask * visible if mask.dtype is DType.bool else _masked(mask, visible)

    stage = chosen("qk_matmul_output_mode", qk_matmul_output_mode, {mode: mode for mode in range(4)})
    given = [query, key, value, *([mask] if mask else [])]
    result, *scores = _attention(given, is_plainly_causal, scale, 1, softcap, stage if output_count > 3 else None)
    if not has_heads:
        result = result.permute(0, 2, 1, 3).reshape(result.shape[0], result.shape[2], result.shape[1] * result.shape[3])
    return [result, key, value, *scores]
