"""Fixing the cache's length, which TensorRT needs to be static."""

import onnx_ir as ir


def fix_context(model: ir.Model, rows: int) -> None:
    for value in (*model.graph.inputs, *model.graph.outputs):
        assert value.shape is not None
        value.shape = ir.Shape([rows if axis == "context" else axis for axis in value.shape])
