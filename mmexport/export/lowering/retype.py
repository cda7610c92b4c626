"""bf16 to fp32, changing types and nothing else, where ONNX Runtime has no bf16 kernel."""

import onnx_ir as ir

from mmexport.export.lowering.editing import Editor, nodes_of

BF16, FP32 = ir.DataType.BFLOAT16, ir.DataType.FLOAT


def pad_in_fp32(model: ir.Model) -> None:
    """In a bf16 graph. Triton's ONNX Runtime, 1.28, has no such Pad on any provider."""
    for node in nodes_of(model, "Pad"):
        edit, (x, *others) = Editor(node), node.inputs
        padded = edit("Pad", edit("Cast", x, to=FP32), *others, **node.attributes)
        edit.replace([edit("Cast", padded, to=BF16)])


def widen_bf16(model: ir.Model) -> None:
    """For the CPU provider. Weights stay bf16 in their file, and are cast where they are used."""
    graph = model.graph
    for value in graph.inputs:
        if value.dtype == BF16:
            value.type = ir.TensorType(FP32)
    for node in list(graph):
        edit = Editor(node)
        for index, source in enumerate(node.inputs):
            if source is not None and source.is_initializer() and source.dtype == BF16:
                node.replace_input_with(index, edit("Cast", source, to=FP32))
        if node.op_type == "Cast" and node.attributes.get_int("to") == BF16:
            node.attributes["to"] = ir.AttrInt64("to", FP32)
        for output in node.outputs:
            if output.dtype == BF16:
                output.type = ir.TensorType(FP32)
