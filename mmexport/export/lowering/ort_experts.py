"""Routed experts as ONNX Runtime's MoE, which computes only those that were chosen."""

from typing import Any

import onnx_ir as ir

from mmexport.export.lowering.editing import Editor, inputs_of, nodes_of
from mmexport.export.lowering.ort_integers import unsigned
from mmexport.export.lowering.stored import Quantized, array_of, derived
from mmexport.runtime.backends.memory import Array
from mmexport.runtime.quality import BLOCK

FLOAT = ir.DataType.FLOAT


def fuse_experts(model: ir.Model) -> None:
    """MoE insists on routing by softmax and top-k, which turn logarithms back into our weights."""
    for node in nodes_of(model, "RoutedExperts"):
        edit = Editor(node)
        x, weights, gate_up, down = inputs_of(node)
        stacks = [*filter(None, map(Quantized.behind, (gate_up, down)))]
        dtype = stacks[0].scales.dtype if stacks else gate_up.dtype

        if dtype != FLOAT:  # the only type of its CPU kernels
            x, gate_up, down = (edit("Cast", v, to=FLOAT) for v in (x, gate_up, down))
        op, options = "MoE", {}
        if stacks:
            op, bits = "QMoE", stacks[0].values.dtype.bitwidth
            options = {"expert_weight_bits": bits} | ({"block_size": BLOCK} if bits == 4 else {})
            matrices = [*_packed(edit, stacks[0]), None, *_packed(edit, stacks[1])]
        else:
            matrices = [gate_up, None, down]
        mixed = edit(
            f"com.microsoft::{op}",
            *(x, edit("Flatten", edit("Log", weights), axis=2), *matrices),
            **options,
            **routing_of(node),
        )
        scaled = edit("Mul", mixed, edit("ReduceSum", weights, edit.constant([-1])))
        edit.replace([edit("Cast", scaled, to=dtype)])


def routing_of(routed_experts: ir.Node) -> dict[str, Any]:
    """The attributes that MoE and QMoE share."""
    return {
        "k": routed_experts.attributes.get_int("chosen"),
        "normalize_routing_weights": 1,
        "activation_type": "swiglu",
        "swiglu_fusion": 1,
        "activation_alpha": 1.0,
        "activation_beta": 0.0,
    }


def _packed(edit: Editor, stack: Quantized) -> tuple[ir.Value, ir.Value]:
    """Unsigned, and packed along the inputs."""
    (count, inputs, outputs), bits = stack.shape, stack.values.dtype.bitwidth

    def values() -> Array:
        return unsigned(array_of(stack.values).swapaxes(1, 2), bits)

    blocks = (inputs // BLOCK,) if bits == 4 else ()
    return (
        derived(edit, values, ir.DataType.UINT8, (count, outputs, inputs * bits // 8)),
        derived(
            edit, lambda: array_of(stack.scales).swapaxes(1, 2), FLOAT, (count, outputs, *blocks)
        ),
    )
