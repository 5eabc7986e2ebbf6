"""ATen's attention operators. Which of them a model holds depends on its device, its types and PyTorch's version."""

from typing import Any

from convsmith.frontends.torch_operators import Scope, Translation, lacks
from convsmith.ops.trace_network import Traced

_PADDING_MASK = 1  # the `mask_type` of a mask that has an entry for each token of each sequence


def _attention(
    s: Scope, query: Traced, key: Traced, value: Traced, mask: Any, dropout: float, causal: bool, scale: Any, gqa: Any
) -> Traced:
    """If `gqa` is None, the operator groups queries by itself wherever there are fewer heads of keys."""
    if dropout:
        lacks(f"with dropout_p={dropout}")
    gqa = query.ndim > 2 if gqa is None else gqa
    return s("ScaledDotProductAttention", query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=gqa)


def _kernel(*names: str) -> Translation:
    """For the operator of one of PyTorch's kernels, whose arguments after the value have these names.

    Its further results are for the backward pass.
    """

    def translation(s: Scope, query: Traced, key: Traced, value: Traced, *rest: Any) -> list[Traced]:
        if len(rest) != len(names):
            lacks("with scales for float8")
        given = dict(zip(names, rest, strict=True))
        # FlashAttention's causal mask ends at the last key, and not at the first.
        if given.get("causal_from_the_end") and query.shape[-2] != key.shape[-2]:
            lacks("with is_causal=True, and other numbers of queries and keys")
        causal = bool(given.get("causal") or given.get("causal_from_the_end"))
        return [_attention(s, query, key, value, given.get("mask"), given["dropout"], causal, given["scale"], None)]

    return translation


def _encoder_layer(s: Scope, x: Traced, channels: int, heads: int, *rest: Any) -> Traced:
    """The fast path of nn.TransformerEncoderLayer, which takes any entry of its mask but zero as hiding a key."""
    projection, merging, (uses_gelu, norms_first, epsilon) = rest[0:2], rest[2:4], rest[4:7]
    first_norm, second_norm, expansion, contraction = (rest[index : index + 2] for index in range(7, 15, 2))
    (mask, mask_type), (batch, tokens, _) = rest[15:], x.shape
    if mask is not None and mask_type == _PADDING_MASK:
        mask = mask.reshape(batch, 1, 1, tokens)
    visible = None if mask is None else s.promoted("Equal", mask, 0)

    def attend(y: Traced) -> Traced:
        parts = s("Linear", y, *projection).reshape(batch, tokens, 3, heads, channels // heads).permute(2, 0, 3, 1, 4)
        attended = s("ScaledDotProductAttention", parts[0], parts[1], parts[2], visible)
        return s("Linear", attended.permute(0, 2, 1, 3).reshape(x.shape), *merging)

    def feed_forward(y: Traced) -> Traced:
        return s("Linear", s("Gelu" if uses_gelu else "Relu", s("Linear", y, *expansion)), *contraction)

    for branch, norm in ((attend, first_norm), (feed_forward, second_norm)):
        if norms_first:
            x = x + branch(s("LayerNormalization", x, *norm, epsilon=epsilon))
        else:
            x = s("LayerNormalization", x + branch(x), *norm, epsilon=epsilon)
    return x


ATTENTION: dict[str, Translation] = {
    "scaled_dot_product_attention": _attention,
    "_scaled_dot_product_flash_attention": _kernel("dropout", "causal_from_the_end", "debug", "scale"),
    "_scaled_dot_product_flash_attention_for_cpu": _kernel("dropout", "causal", "mask", "scale"),
    "_scaled_dot_product_efficient_attention": _kernel("mask", "statistics", "dropout", "causal", "scale"),
    "_scaled_dot_product_cudnn_attention": _kernel("mask", "statistics", "dropout", "causal", "debug", "scale"),
    "_scaled_dot_product_fused_attention_overrideable": _kernel("mask", "dropout", "causal", "debug", "scale"),
    "_transformer_encoder_layer_fwd": _encoder_layer,
    "convsmith.attention": lambda s, query, key, value, mask, causal, scale, gqa, _: _attention(
        s, query, key, value, mask, 0, causal, scale, gqa
    ),
}
