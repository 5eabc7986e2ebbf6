"""Attention while PyTorch traces or differentiates: the custom operator convsmith::attention, which has no gradient."""

import json
from typing import Any

import torch
from torch import Tensor

from convsmith.errors import Unsupported
from convsmith.ops.attention import Settings, checked_settings, launch, result_order
from convsmith.ops.autograd.operators import options_of
from convsmith.runtime.arrays import library_of
from convsmith.runtime.arrays.torch_tensors import needs_gradient
from convsmith.settings import current_options

_SCHEMA = (
    "(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, bool is_causal, float? scale, bool enable_gqa, "
    "str options) -> Tensor"
)


def _kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *rest: Any) -> Any:
    arrays = [each.detach() for each in (query, key, value, mask) if each is not None]
    return launch(options_of(rest[-1]), None, arrays, Settings(*rest[:-1]))


def _fake(query: Tensor, key: Tensor, value: Tensor, _: Any, __: Any, ___: Any, enable_gqa: bool, ____: Any) -> Tensor:
    own = 3 if enable_gqa else 2  # the axes that come from the query alone
    batch = torch.broadcast_shapes(*(each.shape[:-own] for each in (query, key, value)))
    shape = (*batch, *query.shape[-own:-1], value.shape[-1])
    order = result_order(query.stride(), len(shape))
    return torch.empty_permuted(shape, order, dtype=query.dtype, device=query.device)


_OPERATOR = torch.library.custom_op("convsmith::attention", _kernel, mutates_args=(), schema=_SCHEMA)
_OPERATOR.register_fake(_fake)


def attend_tracked(arrays: list[Any], settings: Settings) -> Any:
    if needs_gradient(arrays):
        raise Unsupported(
            "a tensor requires a gradient, but convsmith's attention is for inference; "
            "call it under torch.no_grad(), or train with torch.nn.functional.scaled_dot_product_attention"
        )
    query, key, value, mask = [*arrays, None][:4]
    return _OPERATOR(query, key, value, mask, *settings, json.dumps(current_options()[0]))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _in_graph(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *settings: Any) -> Any:
    arrays = [each for each in (query, key, value, mask) if each is not None]
    return attend_tracked(library_of(query, "query").autocast(arrays, None), checked_settings(*settings))


def attend_compiled(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: Any,
    gqa: bool,
) -> Any:
    """What `torch.compile` traces of a public call. One that trains is left to PyTorch."""
    trains = torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in (query, key, value, mask)
    )
    if trains or dropout_p != 0:
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, dropout_p, causal, scale=scale, enable_gqa=gqa
        )
    return _in_graph(query, key, value, mask, dropout_p, causal, scale, gqa)
