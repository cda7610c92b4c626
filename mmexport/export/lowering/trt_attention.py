"""Cached attention as TensorRT's native cache update and attention."""

import onnx_ir as ir

from mmexport.export.lowering.editing import (
    Editor,
    add_cache_rows,
    cache_heads_and_dim,
    inputs_of,
    nodes_of,
)

TENSOR_SCATTER_OPSET = 24

# What TensorRT's op computes, in standard ops, so that ONNX Runtime can run the same file.
# TensorRT's parser prefers its own importer to this function.
_DEFINITION = """
<ir_version: 11, opset_import: ["": 24, "trt": 1]>
holder () => () {}

<domain: "trt", opset_import: ["": 24]>
TRT_Attention <causal_kind> (query, key, value, mask, query_lengths, kv_lengths) => (attended) {
    zero = Constant <value_int = 0> ()
    one = Constant <value_int = 1> ()
    start = Constant <value_ints = [0]> ()
    row_axis = Constant <value_ints = [2]> ()
    column_axis = Constant <value_ints = [1]> ()
    inner_axes = Constant <value_ints = [1, 2, 3]> ()

    lengths = Cast <to = 7> (kv_lengths)
    longest = ReduceMax (lengths)
    used_key = Slice (key, start, longest, row_axis)
    used_value = Slice (value, start, longest, row_axis)

    query_shape = Shape <start = 2, end = 3> (query)
    query_count = Squeeze (query_shape)
    key_count = Squeeze (longest)
    query_rows = Range (zero, query_count, one)
    key_rows = Range (zero, key_count, one)
    query_column = Unsqueeze (query_rows, column_axis)
    past = Sub (lengths, query_count)
    past_by_slot = Unsqueeze (past, inner_axes)
    own_row = Add (past_by_slot, query_column)
    visible = LessOrEqual (key_rows, own_row)
    attended = Attention <scale = 1.0> (query, used_key, used_value, visible)
}
"""


def use_native_cached_attention(model: ir.Model) -> None:
    """CachedAttention becomes TensorScatter, and TRT_Attention over a window of the cache.

    Its kernels loop over all the rows that they are given, and `kv_lengths` only masks the scores.
    """
    if not (nodes := nodes_of(model, "CachedAttention")):
        return
    numbers, shared = add_cache_rows(model), None
    for node in nodes:
        edit = Editor(node)
        shared = shared or (edit("Shape", numbers), _total_lengths(node, edit, numbers))
        edit.replace(_lower(node, edit, *shared))
    model.opset_imports[""] = TENSOR_SCATTER_OPSET
    model.ir_version = 12
    model.functions.update(ir.from_onnx_text(_DEFINITION).functions)


def _total_lengths(node: ir.Node, edit: Editor, numbers: ir.Value) -> ir.Value:
    """The count of new rows is read from `numbers`, since a shape would be copied from the host."""
    query, *_, past_lengths = inputs_of(node)
    rows = edit("Shape", query, start=1, end=2)
    last = edit("Slice", numbers, edit("Sub", rows, edit.constant([1])), rows, edit.constant([0]))
    return edit("Add", past_lengths, edit("Add", last, edit.constant(1, ir.DataType.INT32)))


def _lower(node: ir.Node, edit: Editor, window: ir.Value, totals: ir.Value) -> list[ir.Value]:
    query, key, value, key_cache, value_cache, past_lengths = inputs_of(node)
    heads = node.attributes["num_heads"].as_int()
    kv_heads, dim = cache_heads_and_dim(key_cache)
    write_at = edit("Cast", past_lengths, to=ir.DataType.INT64)
    caches = [
        edit("TensorScatter", cache, edit.split_heads(new, kv_heads, dim), write_at)
        for cache, new in ((key_cache, key), (value_cache, value))
    ]
    bounds = edit.constant([0]), window, edit.constant([2])
    keys, values = (edit("Slice", cache, *bounds) for cache in caches)
    # Unlike ONNX's Attention, TRT_Attention does not scale, and ignores a `scale` attribute.
    scaled = edit.scaled(edit.split_heads(query, heads, dim), dim**-0.5, key_cache.dtype)
    attended = edit(
        "trt::TRT_Attention", scaled, keys, values, None, None, totals, causal_kind="lower_right"
    )
    return [edit.join_heads(attended, heads * dim), *caches]
