"""Inserts QuantizeLinear and DequantizeLinear around a portable graph's quantised weights."""

from collections.abc import Mapping

import onnx_ir as ir

from mmexport.export.lowering.editing import Editor
from mmexport.runtime.bundle.components import LEAST_ROW_PEAK
from mmexport.runtime.bundle.contract import BLOCK

# The tensors that accompany a quantised weight are stored as `WEIGHT/SUFFIX`, with these suffixes.
SCALES, INPUT_SCALE, FACTORS = "scales", "input_scale", "factors"


def insert_qdq(
    model: ir.Model, stored: Mapping[str, ir.TensorProtocol], inputs: Mapping[str, int]
) -> None:
    """Give each use of a quantised weight its own nodes. `inputs` has unpadded input widths."""
    graph = model.graph

    def part(name: str) -> ir.Value:
        if name not in graph.initializers:
            graph.register_initializer(ir.val(name, const_value=stored[name]))
        return graph.initializers[name]

    for node in list(graph):
        edit = Editor(node)
        for index, weight in enumerate(node.inputs):
            if weight is None or f"{(name := weight.name)}/{SCALES}" not in stored:
                continue
            assert weight.shape is not None and weight.dtype is not None  # noqa: PT018
            if node.op_type == "RoutedExperts":
                # The op takes each expert's matrix as [outputs, inputs].
                restored = _restored_experts(edit, weight, part(f"{name}/{SCALES}"))
                node.replace_input_with(index, edit("Transpose", restored, perm=[0, 2, 1]))
                continue
            is_matrix = node.op_type == "MatMul"  # otherwise an embedding table
            form = {"axis": int(is_matrix)}
            if weight.dtype == ir.DataType.INT4:
                form = {"axis": 0, "block_size": BLOCK}
            restored = edit("DequantizeLinear", weight, part(f"{name}/{SCALES}"), **form)
            if not is_matrix:
                node.replace_input_with(index, restored)
                continue
            x = edit.padded(node.inputs[0], weight.shape.numpy()[0] - inputs[str(name)])
            if f"{name}/{FACTORS}" in stored:
                x = edit("Mul", x, part(f"{name}/{FACTORS}"))
            if f"{name}/{INPUT_SCALE}" not in stored:
                y = edit("MatMul", x, restored)
            elif weight.dtype == ir.DataType.INT8:
                y = _by_rows(edit, x, part(f"{name}/{INPUT_SCALE}"), weight, restored)
            else:
                x = _rounded(edit, x, part(f"{name}/{INPUT_SCALE}"), weight)
                y = edit("MatMul", x, restored)
            edit.replace([y])
            break


def _rounded(edit: Editor, x: ir.Value, scale: ir.Value, like: ir.Value) -> ir.Value:
    zero = edit.constant(0, like.dtype)
    return edit("DequantizeLinear", edit("QuantizeLinear", x, scale, zero), scale, zero)


def _by_rows(
    edit: Editor, x: ir.Value, scale: ir.Value, weight: ir.Value, restored: ir.Value
) -> ir.Value:
    """A matmul whose input is quantised to int8 per token."""
    # TensorRT takes only constant scales, so each token is divided by its peak around the matmul.
    peaks = edit("ReduceMax", edit("Abs", x), edit.constant([-1]))
    peaks = edit("Max", peaks, edit.constant(LEAST_ROW_PEAK, scale.dtype))
    rounded = _rounded(edit, edit("Div", x, peaks), scale, weight)
    return edit("Mul", edit("MatMul", rounded, restored), peaks)


def _restored_experts(edit: Editor, values: ir.Value, scales: ir.Value) -> ir.Value:
    assert values.shape is not None and scales.shape is not None  # noqa: PT018
    block = BLOCK if values.dtype == ir.DataType.INT4 else values.shape[1]
    return edit("DequantizeLinear", values, scales, axis=1, block_size=block)
