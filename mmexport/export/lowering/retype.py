"""bf16 to fp32, changing types and nothing else: ONNX Runtime's CPU provider has no bf16 maths."""

import onnx_ir as ir

from mmexport.export.lowering.editing import Editor

BF16, FP32 = ir.DataType.BFLOAT16, ir.DataType.FLOAT


def widen_bf16(model: ir.Model) -> None:
    """Weights stay bf16 in their file, and are cast where they are used."""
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
