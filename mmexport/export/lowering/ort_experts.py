"""Routed experts as ONNX Runtime's MoE, which computes only those that were chosen."""

import onnx_ir as ir

from mmexport.export.lowering.editing import Editor, inputs_of, nodes_of


def fuse_experts(model: ir.Model) -> None:
    """MoE insists on routing by softmax and top-k, which turn logarithms back into our weights."""
    for node in nodes_of(model, "RoutedExperts"):
        edit = Editor(node)
        x, weights, gate_up, down = inputs_of(node)
        dtype = gate_up.dtype
        if dtype != ir.DataType.FLOAT:  # the only type of its CPU kernel
            x, gate_up, down = (edit("Cast", v, to=ir.DataType.FLOAT) for v in (x, gate_up, down))
        mixed = edit(
            "com.microsoft::MoE",
            *(x, edit("Flatten", edit("Log", weights), axis=2), gate_up, None, down),
            k=node.attributes.get_int("chosen"),
            normalize_routing_weights=1,
            activation_type="swiglu",
            swiglu_fusion=1,
            activation_alpha=1.0,
            activation_beta=0.0,
        )
        scaled = edit("Mul", mixed, edit("ReduceSum", weights, edit.constant([-1])))
        edit.replace([edit("Cast", scaled, to=dtype)])
