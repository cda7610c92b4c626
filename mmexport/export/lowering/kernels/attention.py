"""Replaces attention, with the split and the rotary embedding before it, by our Attention op."""

from collections.abc import Sequence

import onnx_ir as ir

from mmexport.export.lowering.editing import LAYER, Editor, cache_heads_and_dim, inputs_of, nodes_of
from mmexport.export.lowering.weights import split_sizes
from mmexport.runtime.bundle.contract import KERNELS

MOST_HEAD_DIM = 512


def fuse_attention(model: ir.Model, head_dim: int) -> None:
    for node in nodes_of(model, "CachedAttention"):
        heads = node.attributes["num_heads"].as_int()
        _replace(node, heads, *cache_heads_and_dim(inputs_of(node)[3]))
    for node in nodes_of(model, "Attention"):
        # A mask is left to ONNX Runtime. So is a resampler, whose heads may be of any size.
        is_plain = len(inputs_of(node)) == 3 and LAYER.match(str(node.name))
        if is_plain and "q_num_heads" in node.attributes:
            count = node.attributes["q_num_heads"].as_int()
            _replace(node, count, count, head_dim)


def _replace(node: ir.Node, heads: int, kv_heads: int, dim: int) -> None:
    query, key, value, *cache = inputs_of(node)
    tables: Sequence[ir.Value | None] = None, None
    options = {"heads": heads, "kv_heads": kv_heads, "dim": dim}
    first, second = query.producer(), key.producer()
    if first and second and first.op_type == second.op_type == "RotaryEmbedding":
        query, key, tables = inputs_of(first)[0], inputs_of(second)[0], first.inputs[1:]
        options["interleaved"] = first.attributes["interleaved"].as_int()
    sources = []
    for name, part in {"query": query, "key": key, "value": value}.items():
        source, options[f"{name}_at"] = _before_split(part)
        sources.append(source)
    edit, inputs = Editor(node), [*sources, *tables, *cache]
    edit.replace(edit.add(f"{KERNELS}::Attention", inputs, len(node.outputs), **options))


def _before_split(part: ir.Value) -> tuple[ir.Value, int]:
    """The tensor that holds `part` in its last axis, and where it starts."""
    split = part.producer()
    if split is None or not (sizes := split_sizes(split)):
        return part, 0
    return inputs_of(split)[0], sum(sizes[: part.index()])
