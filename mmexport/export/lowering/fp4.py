"""Lowers NVFP4 matmuls: to TensorRT's FP4 ops, or for the CPU to the same weights in 8 bits."""

import numpy as np
import onnx_ir as ir

from mmexport.export.lowering.editing import Editor, inputs_of, nodes_of, producer_of
from mmexport.export.lowering.weights import array_of, derived
from mmexport.runtime.bundle.components import FP4_BLOCK
from mmexport.runtime.utils import Array

# Our op. It rounds each block of its input to FP4, with an FP8 multiple of its second input as the
# block's scale.
ROUND_TO_FP4 = "RoundToFP4"
DYNAMIC_QUANTIZE = "TRT_FP4DynamicQuantize"


def is_fp4(matmul: ir.Node) -> bool:
    source = inputs_of(matmul)[0].producer()
    return source is not None and source.op_type == ROUND_TO_FP4


def quantize_inputs_in_tensorrt(model: ir.Model, dtype: ir.DataType) -> None:
    """The builder joins these nodes and the weight's into one FP4 matmul."""
    for node in nodes_of(model, ROUND_TO_FP4):
        edit, (x, global_scale) = Editor(node), inputs_of(node)
        form = {"axis": -1, "block_size": FP4_BLOCK}
        levels, scales = edit.add(
            f"trt::{DYNAMIC_QUANTIZE}",
            [x, global_scale],
            2,
            scale_type=int(ir.DataType.FLOAT8E4M3FN),
            **form,
        )
        scales = edit("DequantizeLinear", scales, global_scale)
        edit.replace([edit("Cast", edit("DequantizeLinear", levels, scales, **form), to=dtype)])


def widen_to_int8(model: ir.Model) -> None:
    """ONNX Runtime has no FP4 kernel, but twice an FP4 value is an integer. Inputs stay whole."""
    for node in nodes_of(model, ROUND_TO_FP4):
        (matmul,) = node.successors()
        edit = Editor(matmul)
        restored = _as_int8(edit, producer_of(inputs_of(matmul)[1]))
        edit.replace([edit("MatMul", inputs_of(node)[0], restored)])
        model.graph.remove(node, safe=True)


def _as_int8(edit: Editor, cast: ir.Node) -> ir.Value:
    levels, scales = inputs_of(producer_of(inputs_of(cast)[0]))
    values, by_block, global_scale = map(_stored, (levels, *inputs_of(producer_of(scales))))

    def halved() -> Array:
        return np.asarray(array_of(by_block).astype(np.float32) * array_of(global_scale) / 2)

    dtype = ir.DataType(cast.attributes["to"].as_int())
    return edit(
        "DequantizeLinear",
        derived(edit, lambda: array_of(values) * 2, ir.DataType.INT8, values.shape.numpy()),
        derived(edit, halved, dtype, by_block.shape.numpy()),
        axis=0,
        block_size=FP4_BLOCK,
    )


def _stored(value: ir.Value) -> ir.TensorProtocol:
    assert value.const_value is not None
    return value.const_value
