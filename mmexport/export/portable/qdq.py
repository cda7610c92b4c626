"""Adds the nodes that read quantised weights, and round their inputs, to a traced graph."""

from collections.abc import Callable, Mapping

import onnx_ir as ir

from mmexport.export.lowering.editing import OWN_DOMAIN, Editor
from mmexport.export.lowering.fp4 import ROUND_TO_FP4
from mmexport.export.portable.weights import (
    FACTORS,
    GLOBAL_SCALE,
    INPUT_SCALE,
    ORDER,
    SCALES,
    ZEROS,
    segments_of,
)
from mmexport.runtime.bundle.components import LEAST_ROW_PEAK

# Gives the initializer of a weight's part, or None if the weight has no such part.
Parts = Callable[[str], ir.Value | None]


def insert_qdq(
    model: ir.Model,
    stored: Mapping[str, ir.TensorProtocol],
    inputs: Mapping[str, int],
    dtype: ir.DataType,
) -> None:
    """Give each use of a quantised weight its own nodes. `inputs` has unpadded input widths."""
    graph = model.graph

    def initializer(name: str) -> ir.Value:
        if name not in graph.initializers:
            graph.register_initializer(ir.val(name, const_value=stored[name]))
        return graph.initializers[name]

    def parts_of(name: str) -> Parts:
        return lambda part: initializer(f"{name}/{part}") if f"{name}/{part}" in stored else None

    for node in list(graph):
        edit = Editor(node)
        for index, weight in enumerate(node.inputs):
            if weight is None or not (names := segments_of(str(weight.name), stored)):
                continue
            scales = parts_of(names[0])(SCALES)
            if node.op_type == "RoutedExperts":
                # The op takes each expert's matrix as [outputs, inputs].
                block = _block(weight, scales, axis=1)
                restored = edit("DequantizeLinear", weight, scales, axis=1, block_size=block)
                node.replace_input_with(index, edit("Transpose", restored, perm=[0, 2, 1]))
            elif node.op_type != "MatMul":  # an embedding table
                node.replace_input_with(index, edit("DequantizeLinear", weight, scales, axis=0))
            else:
                x, width = node.inputs[0], inputs[names[0]]
                assert x is not None
                ys = [_product(edit, x, width, initializer(n), parts_of(n), dtype) for n in names]
                edit.replace([edit("Concat", *ys, axis=-1) if len(ys) > 1 else ys[0]])
                break


def _size(value: ir.Value | None, axis: int) -> int:
    assert value is not None and value.shape is not None  # noqa: PT018
    return value.shape.numpy()[axis]


def _block(values: ir.Value, scales: ir.Value | None, axis: int = 0) -> int:
    return _size(values, axis) // _size(scales, axis)


def _product(
    edit: Editor, x: ir.Value, width: int, weight: ir.Value, part: Parts, dtype: ir.DataType
) -> ir.Value:
    if (scales := part(SCALES)) is None:
        return edit("MatMul", x, weight)
    restored = _restored(edit, weight, scales, part, dtype)
    if factors := part(FACTORS):
        x = edit("Mul", x, factors)
    if order := part(ORDER):
        x = edit("Gather", x, order, axis=-1)
    x = edit.padded(x, _size(weight, 0) - width)
    if (scale := part(INPUT_SCALE)) is None:
        return edit("MatMul", x, restored)
    if weight.dtype == ir.DataType.INT8:
        return _by_rows(edit, x, scale, weight, restored)
    if weight.dtype == ir.DataType.FLOAT4E2M1:
        return edit("MatMul", edit(f"{OWN_DOMAIN}::{ROUND_TO_FP4}", x, scale), restored)
    return edit("MatMul", _rounded(edit, x, scale, weight), restored)


def _restored(
    edit: Editor, weight: ir.Value, scales: ir.Value, part: Parts, dtype: ir.DataType
) -> ir.Value:
    assert scales.shape is not None
    if len(scales.shape) < 2:
        return edit("DequantizeLinear", weight, scales, axis=1)
    form = {"axis": 0, "block_size": _block(weight, scales)}
    if (global_scale := part(GLOBAL_SCALE)) is None:
        return edit("DequantizeLinear", weight, scales, *filter(None, [part(ZEROS)]), **form)
    # In fp32, since fp16 would hold a global scale with few digits.
    scales = edit("DequantizeLinear", scales, global_scale)
    return edit("Cast", edit("DequantizeLinear", weight, scales, **form), to=dtype)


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
