"""Matmuls and top-k, in the forms that TensorRT computes accurately and on the whole GPU."""

import math

import onnx_ir as ir

from mmexport.export.lowering.editing import Editor, inputs_of, nodes_of
from mmexport.export.lowering.stored import Quantized

FLOAT = ir.DataType.FLOAT
GROUP = 128  # scores that are first reduced to their best


def accumulate_in_fp32(model: ir.Model) -> None:
    """Or TensorRT may sum an fp16 matmul in fp16, with some ten times the error.

    It folds the casts away. Attention stays fused only if the result is cast back at once.
    """
    for node in nodes_of(model, "MatMul") + nodes_of(model, "Gemm"):
        if not any(map(_is_fp32, inputs_of(node))) and not _has_integer_input(node):
            edit = Editor(node)
            wide = [edit("Cast", each, to=FLOAT) for each in inputs_of(node)]
            product = edit(node.op_type, *wide, **node.attributes)
            edit.replace([edit("Cast", product, to=ir.DataType.FLOAT16)])


def add_biases_in_fp32(model: ir.Model, dtype: ir.DataType) -> None:
    """Those of quantised weights.

    Or the builder joins the matmul to a GELU or a Split behind it, and then restores the whole
    weight in every run.
    """
    for node in nodes_of(model, "Add"):
        product, bias = inputs_of(node)
        matmul = product.producer()
        is_biased = matmul and matmul.op_type == "MatMul" and bias.is_initializer()
        if matmul and is_biased and Quantized.behind(matmul.inputs[1]) and bias.dtype == dtype:
            edit = Editor(node)
            total = edit("Add", *(edit("Cast", each, to=FLOAT) for each in (product, bias)))
            edit.replace([edit("Cast", total, to=dtype)])


def _is_fp32(value: ir.Value) -> bool:
    node = value.producer()
    if node is not None and node.op_type == "Cast":
        return node.attributes.get_int("to") == FLOAT
    return value.dtype == FLOAT


def _has_integer_input(matmul: ir.Node) -> bool:
    """Then its sum is an integer too."""
    source = inputs_of(matmul)[0].producer()
    is_rounded = source is not None and source.op_type == "DequantizeLinear"
    stored = Quantized.behind(inputs_of(matmul)[1])
    return is_rounded and stored is not None and stored.values.dtype == ir.DataType.INT8


def find_best_by_groups(model: ir.Model) -> None:
    """One thread block runs each row of a TopK, so it gets only the groups with the highest maxima.

    The k best scores lie in the k best groups.
    """
    for node in nodes_of(model, "TopK"):
        scores, k = inputs_of(node)
        if not scores.is_graph_output():  # a router's, which are few
            continue
        size, count = _last_size(scores), _last_size(node.outputs[0])
        groups = math.ceil(size / GROUP)
        if groups <= 2 * count:
            continue
        edit = Editor(node)
        if spare := groups * GROUP - size:
            lowest = edit.constant(FLOAT.min, FLOAT)
            scores = edit("Pad", scores, edit.constant([0, spare]), lowest, edit.constant([-1]))
        grouped = edit("Reshape", scores, edit.constant([0, groups, GROUP]))
        maxima = edit("ReduceMax", grouped, edit.constant([2]), keepdims=0)
        _, best = edit.add("TopK", [maxima, k], 2)
        starts = edit("Unsqueeze", edit("Mul", best, edit.constant(GROUP)), edit.constant([2]))
        ids = edit("Flatten", edit("Add", starts, edit.constant(range(GROUP))), axis=1)
        values, places = edit.add("TopK", [edit("GatherElements", scores, ids, axis=1), k], 2)
        edit.replace([values, edit("GatherElements", ids, places, axis=1)])


def _last_size(value: ir.Value) -> int:
    assert value.shape is not None
    size = value.shape[-1]
    assert isinstance(size, int)
    return size
