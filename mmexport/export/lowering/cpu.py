"""The passes for ONNX Runtime's CPU provider: fused attention, and fewer nodes in a layer.

On a CPU, starting a node costs a small model as much as the node's work.
"""

import onnx_ir as ir
from onnx_ir.passes import common

from mmexport.export.lowering import fp4, ort_quantized
from mmexport.export.lowering.delta_net import fuse_delta_nets
from mmexport.export.lowering.editing import (
    Editor,
    cache_heads_and_dim,
    inputs_of,
    nodes_of,
    producer_of,
)
from mmexport.export.lowering.ort_moe import fuse_experts
from mmexport.runtime.bundle.components import Component
from mmexport.runtime.enums import Precision

_GROUPED = "com.microsoft::GroupQueryAttention"
_SKIP_NORM = "com.microsoft::SkipSimplifiedLayerNormalization"


def lower_for_cpu(model: ir.Model, component: Component, precision: Precision) -> None:
    fuse_experts(model)
    fuse_delta_nets(model)
    fp4.widen_to_int8(model)
    ort_quantized.restore_only_rows_in_use(model)
    if component.cache_ports:
        ort_quantized.round_small_matmuls_in_kernels(model)
    ort_quantized.fuse_integer_matmuls(model)
    if component.export.quantization:
        common.RemoveUnusedNodesPass()(model)
    fuse_attention(model)
    fuse_cached_attention(model)
    fold_factors_into_norms(model)
    if precision == Precision.FP32:
        rotate_inside_attention(model)
        fold_factors_into_gated_scales(model)
        if component.cache_ports:
            add_inside_norms(model)
        common.RemoveUnusedNodesPass()(model)


def fuse_attention(model: ir.Model) -> None:
    """Replace Attention with MultiHeadAttention, whose memory is linear in the patch count."""
    for node in nodes_of(model, "Attention"):
        edit = Editor(node)
        if (heads := node.attributes.get_int("q_num_heads")) is None:  # a decoder's, over its cache
            continue
        inputs: list[ir.Value | None] = list(node.inputs[:3])
        for mask in inputs_of(node)[3:]:  # [items, 1, queries, keys]
            by_query = edit("Squeeze", mask, edit.constant([1]))
            inputs += [None, edit("Cast", by_query, to=ir.DataType.INT32)]
        edit.replace([edit("com.microsoft::MultiHeadAttention", *inputs, num_heads=heads)])


def fuse_cached_attention(model: ir.Model) -> None:
    """Replace CachedAttention with GroupQueryAttention, which appends to the KV cache in place.

    That op takes one sequence of any length, or any number of sequences of one token each.
    """
    lengths: list[ir.Value] = []
    for node in nodes_of(model, "CachedAttention"):
        edit = Editor(node)
        if not lengths:  # the same for every layer
            totals = edit.total_lengths(node)
            last_rows = edit("Sub", totals, edit.constant(1, ir.DataType.INT32))
            lengths = [last_rows, edit("ReduceMax", totals, keepdims=0)]
        replace_with_grouped(edit, node, lengths)


def replace_with_grouped(edit: Editor, node: ir.Node, lengths: list[ir.Value]) -> None:
    *tensors, _ = inputs_of(node)
    heads, kv_heads = node.attributes.get_int("num_heads"), cache_heads_and_dim(tensors[-1])[0]
    edit.replace(edit.add(_GROUPED, tensors + lengths, 3, num_heads=heads, kv_num_heads=kv_heads))


def fold_factors_into_norms(model: ir.Model) -> None:
    """Fold smoothing factors into the norm before them. ONNX Runtime multiplies them at load."""
    for node in nodes_of(model, "Mul"):
        x, factors = inputs_of(node)
        norm = x.producer()
        if norm is None or norm.op_type not in ("RMSNormalization", "LayerNormalization"):
            continue
        if factors.is_initializer() and len(x.uses()) == 1:
            edit, (source, *weights) = Editor(node), inputs_of(norm)
            scaled = [edit("Mul", each, factors) for each in weights]
            edit.replace([edit(norm.op_type, source, *scaled, **norm.attributes)])
            model.graph.remove(norm, safe=True)


def fold_factors_into_gated_scales(model: ir.Model) -> None:
    """Fold a gated MLP's down-projection smoothing factors into its up-projection's scales."""
    for node in nodes_of(model, "Mul"):
        gated, factors = inputs_of(node)
        if not factors.is_initializer() or not (path := _made_by(gated, "Mul")):
            continue
        _, up = inputs_of(path[0])
        if not (path := _made_by(up, "Split", "MatMul")) or up.index() != 1:
            continue
        if not (path := _made_by(inputs_of(path[-1])[1], "DequantizeLinear")):
            continue
        (restore,) = path
        if "block_size" in restore.attributes or "axis" not in restore.attributes:
            continue
        edit, scales = Editor(restore), inputs_of(restore)[1]
        ones = edit("Div", factors, factors)
        by_column = edit("Concat", ones, factors, axis=0)
        restore.replace_input_with(1, edit("Mul", scales, by_column))
        node.outputs[0].replace_all_uses_with(gated)
        model.graph.remove(node, safe=True)


def _made_by(value: ir.Value, *op_types: str) -> list[ir.Node]:
    """The producers of `value`, following first inputs, if they are single-use `op_types`."""
    path = []
    for op_type in op_types:
        node = value.producer()
        if node is None or node.op_type != op_type or len(value.uses()) != 1:
            return []
        path.append(node)
        value = inputs_of(node)[0]
    return path


def add_inside_norms(model: ir.Model) -> None:
    """Fuse each residual Add and the norm after it into one node that outputs both results."""
    for norm in nodes_of(model, "RMSNormalization"):
        total, weight = inputs_of(norm)
        add = total.producer()
        if add is None or add.op_type != "Add" or any(x.is_initializer() for x in inputs_of(add)):
            continue
        edit, epsilon = Editor(norm), norm.attributes["epsilon"].as_float()
        normed, *statistics, total = edit.add(_SKIP_NORM, [*add.inputs, weight], 4, epsilon=epsilon)
        for each in statistics:
            each.name = ""
        edit.replace([normed])
        Editor(add).replace([total])
    model.graph.sort()  # a sum may have been read before its norm


def rotate_inside_attention(model: ir.Model) -> None:
    """Move the Q/K/V split and the rotary embedding into GroupQueryAttention."""
    tables: list[ir.Value] = []
    for node in nodes_of(model, "GroupQueryAttention"):
        query, _, value, *others = inputs_of(node)
        turn, split = producer_of(query), producer_of(value)
        if turn.op_type != "RotaryEmbedding" or inputs_of(turn)[0].producer() is not split:
            continue
        if turn.attributes["rotary_embedding_dim"].as_int() % 16:
            continue
        edit = Editor(node)
        tables = tables or _tables(edit, inputs_of(turn)[1:], total=others[-1])
        options = {"do_rotary": 1, "rotary_interleaved": turn.attributes["interleaved"].as_int()}
        inputs = [split.inputs[0], None, None, *others, *tables]
        edit.replace(edit.add(_GROUPED, inputs, 3, **options, **node.attributes))


def _tables(edit: Editor, angles: list[ir.Value], total: ir.Value) -> list[ir.Value]:
    """The new tokens' cosine and sine tables, padded to the length the op checks, and indices."""
    rows = edit("Shape", angles[0], end=2)
    places = edit("Range", edit.constant(0), edit("ReduceProd", rows, keepdims=0), edit.constant(1))
    spare = edit("Mul", edit("Cast", total, to=ir.DataType.INT64), edit.constant([0, 0, 1, 0]))
    padded = [edit("Pad", edit("Flatten", each, axis=2), spare) for each in angles]
    return [*padded, edit("Reshape", places, rows)]
