"""Matmuls, in the form that TensorRT computes accurately."""

import onnx_ir as ir

from mmexport.export.lowering.editing import Editor, inputs_of, nodes_of
from mmexport.export.lowering.stored import Quantized

FLOAT = ir.DataType.FLOAT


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
