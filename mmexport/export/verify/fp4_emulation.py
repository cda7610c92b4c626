"""Replaces a TensorRT graph's FP4 nodes, one by one, with plain ops that the CPU can run."""

import onnx_ir as ir

from mmexport.export.lowering.editing import Editor, inputs_of, nodes_of
from mmexport.export.lowering.fp4 import DYNAMIC_QUANTIZE
from mmexport.export.lowering.weights import FP4_LEVELS, seen_as

FLOAT, FP8 = ir.DataType.FLOAT, ir.DataType.FLOAT8E4M3FN


def emulate_fp4(model: ir.Model) -> None:
    """FP4 values become fp32 ones. A weight is still read from its packed bytes."""
    rounded = {_quantize(node) for node in nodes_of(model, DYNAMIC_QUANTIZE)}
    for node in nodes_of(model, "DequantizeLinear"):
        edit, (levels, scales, *_) = Editor(node), inputs_of(node)
        if levels.dtype == ir.DataType.FLOAT4E2M1:
            assert levels.const_value is not None
            packed, levels = levels, _unpacked(edit, levels.const_value)
            edit.replace([_scaled(edit, node, levels, scales)])
            del model.graph.initializers[str(packed.name)]
        elif levels in rounded:
            edit.replace([_scaled(edit, node, levels, scales)])


def _unpacked(edit: Editor, packed: ir.TensorProtocol) -> ir.Value:
    raw = seen_as(edit, packed, ir.DataType.UINT8, [packed.nbytes])
    pairs = [[FP4_LEVELS[byte & 15], FP4_LEVELS[byte >> 4]] for byte in range(256)]
    levels = edit("Gather", edit.constant(pairs, FLOAT), edit("Cast", raw, to=ir.DataType.INT32))
    return edit("Reshape", levels, edit.constant(packed.shape.numpy()))


def _in_blocks(edit: Editor, node: ir.Node, x: ir.Value) -> ir.Value:
    """`x` with the node's axis, which is its first or its last, split into blocks."""
    blocks = edit.constant([-1, node.attributes["block_size"].as_int()])
    if node.attributes["axis"].as_int() == 0:
        return edit("Reshape", x, edit("Concat", blocks, edit("Shape", x, start=1), axis=0))
    return edit("Reshape", x, edit("Concat", edit("Shape", x, end=-1), blocks, axis=0))


def _scaled(edit: Editor, node: ir.Node, levels: ir.Value, scales: ir.Value) -> ir.Value:
    inner = edit.constant([1 if node.attributes["axis"].as_int() == 0 else -1])
    product = edit("Mul", _in_blocks(edit, node, levels), edit("Unsqueeze", scales, inner))
    return edit("Reshape", product, edit("Shape", levels))


def _quantize(node: ir.Node) -> ir.Value:
    """Compute a dynamic quantiser's FP4 values and FP8 scales, and return the former."""
    edit, (x, global_scale) = Editor(node), inputs_of(node)
    last, (tiny, half, two, six) = (
        edit.constant([-1]),
        (edit.constant(each, FLOAT) for each in (1e-30, 0.5, 2, 6)),
    )
    blocks = _in_blocks(edit, node, edit("Cast", x, to=FLOAT))
    exact = edit("Div", edit("ReduceMax", edit("Abs", blocks), last, keepdims=0), six)
    scales = edit("Cast", edit("Div", exact, global_scale), to=FP8)  # which saturates
    whole = edit("Max", edit("Mul", edit("Cast", scales, to=FLOAT), global_scale), tiny)
    levels = edit(
        "Clip", edit("Div", blocks, edit("Unsqueeze", whole, last)), edit("Neg", six), six
    )
    # FP4's values are 0.5 apart up to 2, 1 apart up to 4, and then 2 apart.
    steps = edit("Clip", edit("Floor", edit("Mul", edit("Abs", levels), half)), half, two)
    levels = edit("Mul", edit("Round", edit("Div", levels, steps)), steps)
    edit.replace([levels := edit("Reshape", levels, edit("Shape", x)), scales])
    return levels
