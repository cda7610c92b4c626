"""Operations that trace to one ONNX node each, for lowering to find, and otherwise run in torch.

Heads are packed in the last axis, [batch, rows, heads x dim], so a layer needs no reshapes.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _node(
    op: str, inputs: list[Tensor], outputs_like: list[Tensor], **attributes: Any
) -> list[Tensor]:
    outputs = torch.onnx.ops.symbolic_multi_out(
        op,
        inputs,
        attributes,
        dtypes=[like.dtype for like in outputs_like],
        shapes=[like.shape for like in outputs_like],
        version=1 if "::" in op else None,
    )
    return [output.to(inputs[0].device) for output in outputs]


def _split_heads(x: Tensor, heads: int) -> Tensor:
    return torch.unflatten(x, -1, (heads, -1)).transpose(1, 2)


def _join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if torch.onnx.is_in_onnx_export():
        return _node("RMSNormalization", [x, weight], [x], epsilon=epsilon, stash_type=1)[0]
    return functional.rms_norm(x.float(), x.shape[-1:], eps=epsilon).to(x.dtype) * weight


def rotate(x: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
    """Rotary embedding that pairs each head's first half with its second."""
    if torch.onnx.is_in_onnx_export():
        return _node("RotaryEmbedding", [x, cos, sin], [x], num_heads=heads)[0]
    first, second = x.unflatten(-1, (heads, -1)).chunk(2, dim=-1)
    cos, sin = cos[:, :, None], sin[:, :, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).flatten(2)


def attention(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    """Every row of an item attends to every other."""
    if torch.onnx.is_in_onnx_export():
        inputs = [query, key, value]
        return _node("Attention", inputs, [query], q_num_heads=heads, kv_num_heads=heads)[0]
    query, key, value = (_split_heads(x, heads) for x in (query, key, value))
    return _join_heads(functional.scaled_dot_product_attention(query, key, value))


def cached_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,  # [batch, kv heads, context, dim]
    value_cache: Tensor,
    past_lengths: Tensor,  # [batch]
    heads: int,
) -> list[Tensor]:
    """Appends the new rows to the caches in place, then attends causally to all that they hold."""
    if torch.onnx.is_in_onnx_export():
        inputs = [query, key, value, key_cache, value_cache, past_lengths]
        outputs_like = [query, key_cache, value_cache]
        return _node("mmexport::CachedAttention", inputs, outputs_like, num_heads=heads)
    query = _split_heads(query, heads)
    key, value = (_split_heads(x, key_cache.shape[1]) for x in (key, value))
    attended = []
    for slot, start in enumerate(past_lengths.tolist()):
        end = start + query.shape[2]
        key_cache[slot, :, start:end] = key[slot]
        value_cache[slot, :, start:end] = value[slot]
        visible = torch.arange(end) <= torch.arange(start, end)[:, None]
        keys, values = key_cache[slot, :, :end], value_cache[slot, :, :end]
        attended.append(
            functional.scaled_dot_product_attention(
                query[slot], keys, values, visible, enable_gqa=True
            )
        )
    return [_join_heads(torch.stack(attended)), key_cache, value_cache]
