"""Lowers attention, norms and rotary embeddings to the plain ops that TensorRT 10 parses.

That version cannot update an input in place. The KV cache is only read, and the new keys and values
leave as one output, for the runtime to append.
"""

import onnx_ir as ir

from mmexport.export.lowering.editing import (
    Editor,
    add_cache_rows,
    cache_heads_and_dim,
    inputs_of,
    nodes_of,
)
from mmexport.runtime.bundle.contract import NEW_ROWS

FLOAT = ir.DataType.FLOAT
INT32 = ir.DataType.INT32
_SWAP = [0, 1, 3, 2]


def expand_attention(model: ir.Model, dim: int, dtype: ir.DataType) -> None:
    """Replace Attention with MatMul and Softmax. `dim` is the head size."""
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
    """Replace CachedAttention with plain ops that read the KV cache and output its new entries."""
    # The length of the added input sets how much of the cache is read, and so a token's cost.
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
        # Each KV head's query heads are stacked as rows, so that the cache is not repeated.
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
    """The mask of cached, then causal new, tokens: [batch, 1, groups x tokens, window + tokens]."""
    count = edit("Cast", edit("Gather", edit("Shape", query), edit.constant(1)), to=INT32)
    rows = edit("Range", edit.constant(0, INT32), count, edit.constant(1, INT32))
    query_rows = edit("Unsqueeze", edit("Concat", *[rows] * groups, axis=0), edit.constant([1]))
    # For each key, the first query that sees it: 0 for a filled position, and none for the rest.
    past = edit("Unsqueeze", past_lengths, edit.constant([1, 2, 3]))
    cached = edit("Where", edit("Less", numbers, past), edit.constant(0, INT32), count)
    fresh = edit("Add", rows, edit("Mul", past, edit.constant(0, INT32)))
    return edit("LessOrEqual", edit("Concat", cached, fresh, axis=3), query_rows)


def _bias(edit: Editor, visible: ir.Value, dtype: ir.DataType) -> ir.Value:
    """A mask as a finite attention bias, since a tiled kernel could turn a masked tile into NaN.

    In fp16 the bias leaves room for a negative score to be added.
    """
    hidden = edit.constant(max(float(dtype.min) / 2, -1e30), dtype)
    return edit("Where", visible, edit.constant(0, dtype), hidden)


def expand_norms(model: ir.Model) -> None:
    """Replace norms with plain ops in fp32, since a square overflows fp16 from 256."""
    for node in nodes_of(model, "RMSNormalization"):
        edit = Editor(node)
        x, weight = inputs_of(node)
        unit = _unit_length(edit, edit("Cast", x, to=FLOAT), node)
        edit.replace([edit("Mul", edit("Cast", unit, to=weight.dtype), weight)])
    # The parser sets this op's precision, which a strongly typed network may refuse.
    for node in nodes_of(model, "LayerNormalization"):
        edit, dtype = Editor(node), inputs_of(node)[1].dtype
        x, weight, bias = (edit("Cast", value, to=FLOAT) for value in inputs_of(node))
        unit = _unit_length(edit, edit("Sub", x, edit("ReduceMean", x, edit.constant([-1]))), node)
        edit.replace([edit("Cast", edit("Add", edit("Mul", unit, weight), bias), to=dtype)])


def _unit_length(edit: Editor, x: ir.Value, norm: ir.Node) -> ir.Value:
    mean = edit("ReduceMean", edit("Mul", x, x), edit.constant([-1]))
    epsilon = edit.constant(norm.attributes.get_float("epsilon", 1e-5), FLOAT)
    return edit("Div", x, edit("Sqrt", edit("Add", mean, epsilon)))


def expand_rotations(model: ir.Model, dim: int) -> None:
    """Replace RotaryEmbedding with plain ops. `dim` is the head size."""
    for node in nodes_of(model, "RotaryEmbedding"):
        edit = Editor(node)
        x, *angles = inputs_of(node)
        heads, turned = (node.attributes[n].as_int() for n in ("num_heads", "rotary_embedding_dim"))
        by_head = edit("Reshape", x, edit.constant([0, 0, heads, dim]))
        parts = [by_head]
        if turned < dim:
            parts = [
                *edit.add("Split", [by_head, edit.constant([turned, dim - turned])], 2, axis=3)
            ]
        parts[0] = _turn(edit, parts[0], angles, turned, node.attributes["interleaved"].as_int())
        joined = edit("Concat", *parts, axis=3) if len(parts) > 1 else parts[0]
        edit.replace([edit("Reshape", joined, edit.constant([0, 0, heads * dim]))])


def _turn(
    edit: Editor, x: ir.Value, angles: list[ir.Value], dims: int, interleaved: int
) -> ir.Value:
    """Rotate `x`, [batch, tokens, heads, dims], in pairs that are adjacent or `dims` / 2 apart."""
    axis, new_axes = (4, [2, 4]) if interleaved else (3, [2])
    cos, sin = (edit("Unsqueeze", each, edit.constant(new_axes)) for each in angles)
    if interleaved:
        x = edit("Reshape", x, edit.constant([0, 0, 0, dims // 2, 2]))
    half = 1 if interleaved else dims // 2
    first, second = edit.add("Split", [x, edit.constant([half, half])], 2, axis=axis)
    turned = edit(
        "Concat",
        edit("Sub", edit("Mul", first, cos), edit("Mul", second, sin)),
        edit("Add", edit("Mul", second, cos), edit("Mul", first, sin)),
        axis=axis,
    )
    return edit("Reshape", turned, edit.constant([0, 0, 0, dims])) if interleaved else turned
