"""The passes for TensorRT and TensorRT-RTX: native attention, and sums in fp32."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from mmexport.export.lowering import delta_net, fp4, primitive
from mmexport.export.lowering.editing import (
    TENSOR_SCATTER_IR_VERSION,
    TENSOR_SCATTER_OPSET,
    Editor,
    add_cache_rows,
    cache_heads_and_dim,
    find_best_by_groups,
    inputs_of,
    nodes_of,
)
from mmexport.export.lowering.tensorrt_moe import compute_all_experts, compute_chosen_or_all_experts
from mmexport.export.lowering.tensorrt_weights import look_up_words, rewrite_quantized_matmuls
from mmexport.export.lowering.weights import StoredQuantized
from mmexport.export.plan.limits import gathers_experts
from mmexport.runtime.bundle.components import Component
from mmexport.runtime.enums import Lowering, Precision, Target
from mmexport.runtime.errors import MMExportError

FLOAT = ir.DataType.FLOAT

# The newest versions that TensorRT 10.3 reads. The remaining ops have only gained types since.
PRIMITIVE_OPSET, PRIMITIVE_IR_VERSION = 20, 9
# Its parser also takes INT4 blocks, which ONNX has only from these versions on.
BLOCKS_OPSET, BLOCKS_IR_VERSION = 21, 10
FP4_OPSET, FP4_IR_VERSION = 23, 11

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


def lower_for_tensorrt(
    model: ir.Model, component: Component, target: Target, lowering: Lowering, precision: Precision
) -> None:
    if gathers_experts(component, target, lowering):
        compute_chosen_or_all_experts(model)
    else:
        compute_all_experts(model)
    dtype = ir.DataType.from_numpy(np.dtype(precision.dtype))
    # INT4 halves double the arithmetic, which limits a tower.
    lacks_int8 = lowering == Lowering.PRIMITIVE or target == Target.TENSORRT
    rewrite_quantized_matmuls(model, splits_all=lacks_int8 and bool(component.cache_ports))
    if not component.cache_ports:
        add_biases_in_fp32(model, dtype)
    elif lacks_int8:
        look_up_words(model)
    common.RemoveUnusedNodesPass()(model)
    if lowering == Lowering.PRIMITIVE:
        _check_scores(component, precision)
        _to_primitives(model, component.dimensions.head_dim, dtype)
    else:
        use_native_cached_attention(model)
    find_best_by_groups(model)
    if precision == Precision.FP16:
        accumulate_in_fp32(model)
    fp4.quantize_inputs_in_tensorrt(model, dtype)
    # Last, since its matmuls are fp32 throughout.
    delta_net.expand_delta_nets(model, component, in_place=lowering == Lowering.NATIVE)
    delta_net.output_new_states(model, component)
    if lowering == Lowering.NATIVE and component.state_ports:
        model.opset_imports[""], model.ir_version = TENSOR_SCATTER_OPSET, TENSOR_SCATTER_IR_VERSION


def _check_scores(component: Component, precision: Precision) -> None:
    if precision == Precision.FP16 and (peak := component.export.score_peak) > 65504:
        raise MMExportError(
            f"the {component.name}'s attention scores reach {peak:,.0f}, and primitive ops keep "
            "them in fp16, which ends at 65,504: build the checkpoint with --dtype bf16"
        )


def _to_primitives(model: ir.Model, head_dim: int, dtype: ir.DataType) -> None:
    primitive.expand_norms(model)
    primitive.expand_rotations(model, head_dim)
    primitive.expand_attention(model, head_dim, dtype)
    primitive.read_cache_only(model, dtype)
    model.opset_imports[""], model.ir_version = PRIMITIVE_OPSET, PRIMITIVE_IR_VERSION
    if nodes_of(model, "DequantizeLinear"):
        model.opset_imports[""], model.ir_version = BLOCKS_OPSET, BLOCKS_IR_VERSION
    if nodes_of(model, fp4.ROUND_TO_FP4):
        model.opset_imports[""], model.ir_version = FP4_OPSET, FP4_IR_VERSION


def use_native_cached_attention(model: ir.Model) -> None:
    """Replace CachedAttention with TensorScatter and TRT_Attention over a window of the cache.

    The kernels loop over every position that they are given: `kv_lengths` only masks the scores.
    """
    if not (nodes := nodes_of(model, "CachedAttention")):
        return
    numbers, shared = add_cache_rows(model), None
    for node in nodes:
        edit = Editor(node)
        shared = shared or (edit("Shape", numbers), _total_lengths(node, edit, numbers))
        edit.replace(_lower(node, edit, *shared))
    model.opset_imports[""], model.ir_version = TENSOR_SCATTER_OPSET, TENSOR_SCATTER_IR_VERSION
    model.functions.update(ir.from_onnx_text(_DEFINITION).functions)


def _total_lengths(node: ir.Node, edit: Editor, numbers: ir.Value) -> ir.Value:
    """Each slot's new length. The token count comes from `numbers`: a shape needs a host copy."""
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


def accumulate_in_fp32(model: ir.Model) -> None:
    """Cast fp16 matmuls to fp32, or TensorRT may sum in fp16, with some ten times the error.

    TensorRT folds the casts away. Attention stays fused only if the result is cast back at once.
    """
    for node in nodes_of(model, "MatMul") + nodes_of(model, "Gemm"):
        if not any(map(_is_fp32, inputs_of(node))) and not (
            _has_integer_input(node) or fp4.is_fp4(node)
        ):
            edit = Editor(node)
            wide = [edit("Cast", each, to=FLOAT) for each in inputs_of(node)]
            product = edit(node.op_type, *wide, **node.attributes)
            edit.replace([edit("Cast", product, to=ir.DataType.FLOAT16)])


def add_biases_in_fp32(model: ir.Model, dtype: ir.DataType) -> None:
    """Add the biases of quantised matmuls in fp32.

    Otherwise the builder fuses the matmul with a following GELU or Split, and then dequantises the
    whole weight in every run.
    """
    for node in nodes_of(model, "Add"):
        product, bias = inputs_of(node)
        matmul = product.producer()
        if matmul is None or matmul.op_type != "MatMul" or not bias.is_initializer():
            continue
        is_quantized = StoredQuantized.from_value(matmul.inputs[1]) or fp4.is_fp4(matmul)
        if is_quantized and bias.dtype == dtype:
            edit = Editor(node)
            total = edit("Add", *(edit("Cast", each, to=FLOAT) for each in (product, bias)))
            edit.replace([edit("Cast", total, to=dtype)])


def _is_fp32(value: ir.Value) -> bool:
    node = value.producer()
    if node is not None and node.op_type == "Cast":
        return node.attributes.get_int("to") == FLOAT
    return value.dtype == FLOAT


def _has_integer_input(matmul: ir.Node) -> bool:
    """Whether both operands of a matmul are int8, so that it sums in integers."""
    source = inputs_of(matmul)[0].producer()
    is_rounded = source is not None and source.op_type == "DequantizeLinear"
    stored = StoredQuantized.from_value(inputs_of(matmul)[1])
    return is_rounded and stored is not None and stored.values.dtype == ir.DataType.INT8
