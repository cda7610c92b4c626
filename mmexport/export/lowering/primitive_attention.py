"""Attention as two matmuls around a softmax, which TensorRT 10 fuses where it can.

That version cannot update an input in place. The cache is only read, and the keys and values of
the new rows leave as one output, for the runtime to append.
"""

import onnx_ir as ir

from mmexport.export.lowering.editing import (
    Editor,
    add_cache_rows,
    cache_heads_and_dim,
    inputs_of,
    nodes_of,
)
from mmexport.runtime.components import NEW_ROWS

INT32 = ir.DataType.INT32
_SWAP = [0, 1, 3, 2]


def expand_attention(model: ir.Model, dim: int, dtype: ir.DataType) -> None:
    """`dim` is the size of a head."""
    for node in nodes_of(model, "Attention"):
        edit, heads = Editor(node), node.attributes["q_num_heads"].as_int()
        query, key, value = (edit.split_heads(x, heads, dim) for x in inputs_of(node)[:3])
        query = edit.scaled(query, dim**-0.5, dtype)
        scores = edit("MatMul", query, edit("Transpose", key, perm=_SWAP))
        for mask in inputs_of(node)[3:]:
            scores = edit("Add", scores, _bias(edit, mask, dtype))
        attended = edit("MatMul", edit("Softmax", scores, axis=-1), value)
        edit.replace([edit.join_heads(attended, heads * dim)])


def read_cache_only(model: ir.Model, dtype: ir.DataType) -> None:
    """The length of the new input says how much of the cache is read, and so what a token costs."""
    nodes, graph = nodes_of(model, "CachedAttention"), model.graph
    if not nodes:
        return
    numbers = add_cache_rows(model)
    kv_heads, dim = cache_heads_and_dim(inputs_of(nodes[0])[3])
    first_cache = str(inputs_of(nodes[0])[3].name)
    bias, new_rows = None, []
    for node in nodes:
        edit, heads = Editor(node), node.attributes["num_heads"].as_int()
        query, *new, key_cache, value_cache, past_lengths = inputs_of(node)
        if bias is None:  # the same for every layer
            window = edit("Shape", numbers)
            visible = _visible(edit, query, numbers, past_lengths, heads // kv_heads)
            bias = _bias(edit, visible, dtype)
        new = [edit.split_heads(x, kv_heads, dim) for x in new]
        new_rows += [edit("Unsqueeze", x, edit.constant([0])) for x in new]
        bounds = edit.constant([0]), window, edit.constant([2])
        keys, values = (
            edit("Concat", edit("Slice", cache, *bounds), rows, axis=2)
            for cache, rows in zip((key_cache, value_cache), new, strict=True)
        )
        # The query heads of one key head become rows, so that the cache is not repeated for each.
        query = edit.scaled(edit.split_heads(query, heads, dim), dim**-0.5, dtype)
        folded = edit("Reshape", query, edit.constant([0, kv_heads, -1, dim]))
        scores = edit("MatMul", folded, edit("Transpose", keys, perm=_SWAP))
        shares = edit("Softmax", edit("Add", scores, bias), axis=-1)
        attended = edit("MatMul", shares, values)
        attended = edit("Reshape", attended, edit.constant([0, heads, -1, dim]))
        if node is nodes[-1]:
            stacked = edit("Concat", *new_rows, axis=0)
        for present in node.outputs[1:]:
            graph.outputs.remove(present)
        edit.replace([edit.join_heads(attended, heads * dim)])
    stacked.name = f"{NEW_ROWS}.{first_cache.rpartition('.')[2]}"
    stacked.dtype = dtype
    stacked.shape = ir.Shape([len(new_rows), "batch", kv_heads, "sequence", dim])
    graph.outputs.append(stacked)


def _visible(
    edit: Editor, query: ir.Value, numbers: ir.Value, past_lengths: ir.Value, groups: int
) -> ir.Value:
    """[batch, 1, groups x rows, window + rows]: the cache's filled rows, then causal new ones."""
    count = edit("Cast", edit("Gather", edit("Shape", query), edit.constant(1)), to=INT32)
    rows = edit("Range", edit.constant(0, INT32), count, edit.constant(1, INT32))
    query_rows = edit("Unsqueeze", edit("Concat", *[rows] * groups, axis=0), edit.constant([1]))
    # For each key, the first query row that sees it: 0 for a filled row, and none for the rest.
    past = edit("Unsqueeze", past_lengths, edit.constant([1, 2, 3]))
    cached = edit("Where", edit("Less", numbers, past), edit.constant(0, INT32), count)
    fresh = edit("Add", rows, edit("Mul", past, edit.constant(0, INT32)))
    return edit("LessOrEqual", edit("Concat", cached, fresh, axis=3), query_rows)


def _bias(edit: Editor, visible: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Finite, or a kernel that takes keys in blocks could make NaN of a wholly hidden block.

    In fp16 it leaves room for a negative score to be added.
    """
    hidden = edit.constant(max(float(dtype.min) / 2, -1e30), dtype)
    return edit("Where", visible, edit.constant(0, dtype), hidden)
