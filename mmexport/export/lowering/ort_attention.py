"""Attention as ONNX Runtime's fused ops."""

import onnx_ir as ir

from mmexport.export.lowering.editing import Editor, cache_heads_and_dim, inputs_of, nodes_of


def fuse_attention(model: ir.Model) -> None:
    """Attention becomes MultiHeadAttention, whose memory is linear in the patches."""
    for node in nodes_of(model, "Attention"):
        edit = Editor(node)
        heads = node.attributes.get_int("q_num_heads")
        inputs: list[ir.Value | None] = list(node.inputs[:3])
        for mask in inputs_of(node)[3:]:  # [items, 1, queries, keys]
            by_query = edit("Squeeze", mask, edit.constant([1]))
            inputs += [None, edit("Cast", by_query, to=ir.DataType.INT32)]
        edit.replace([edit("com.microsoft::MultiHeadAttention", *inputs, num_heads=heads)])


def fuse_cached_attention(model: ir.Model) -> None:
    """CachedAttention becomes GroupQueryAttention, which appends to a shared buffer in place.

    That op takes one sequence of any length, or any number of sequences of one row.
    """
    lengths: list[ir.Value] = []
    for node in nodes_of(model, "CachedAttention"):
        edit = Editor(node)
        *tensors, _ = inputs_of(node)
        if not lengths:  # the same for every layer
            totals = edit.total_lengths(node)
            last_rows = edit("Sub", totals, edit.constant(1, ir.DataType.INT32))
            lengths = [last_rows, edit("ReduceMax", totals, keepdims=0)]
        outputs = edit.add(
            "com.microsoft::GroupQueryAttention",
            [*tensors, *lengths],
            outputs=3,
            num_heads=node.attributes.get_int("num_heads"),
            kv_num_heads=cache_heads_and_dim(tensors[-1])[0],
        )
        edit.replace(outputs)
