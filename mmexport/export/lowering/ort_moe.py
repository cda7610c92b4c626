"""Lowers routed experts to ONNX Runtime's MoE and QMoE, which compute only the chosen experts."""

from typing import Any

import onnx_ir as ir

from mmexport.export.lowering.editing import Editor, inputs_of, nodes_of
from mmexport.export.lowering.ort_quantized import unsigned, zero_padded
from mmexport.export.lowering.weights import StoredQuantized, array_of, derived
from mmexport.runtime.utils import Array, round_up

FLOAT = ir.DataType.FLOAT
_TILE = 64  # QMoE's widths must be multiples of this
_LEAST_RATIO = 1e-30  # stands for zero, so that the kernel's softmax sees no infinity


def fuse_experts(model: ir.Model) -> None:
    """Replace RoutedExperts with MoE or QMoE, for the CPU provider."""
    # The op always routes by softmax and top-k, so it gets the logarithms of the routing weights.
    for node in nodes_of(model, "RoutedExperts"):
        edit = Editor(node)
        x, weights, gate_up, down = inputs_of(node)
        stacks = [*filter(None, map(StoredQuantized.from_value, (gate_up, down)))]
        dtype = stacks[0].scales.dtype if stacks else gate_up.dtype

        if dtype != FLOAT:  # MoE's CPU kernels take only fp32
            x, gate_up, down = (edit("Cast", v, to=FLOAT) for v in (x, gate_up, down))
        op, options = "MoE", {}
        if stacks:
            op, options = "QMoE", _encoding_of(stacks[0])
            matrices = [*_packed_for_cpu(edit, stacks[0]), None, *_packed_for_cpu(edit, stacks[1])]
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


def _encoding_of(stack: StoredQuantized) -> dict[str, Any]:
    bits = stack.values.dtype.bitwidth
    return {"expert_weight_bits": bits} | ({"block_size": stack.block} if bits == 4 else {})


def _packed_for_cpu(edit: Editor, stack: StoredQuantized) -> tuple[ir.Value, ir.Value]:
    """Expert weights, unsigned and packed along the input axis, and their scales."""
    (count, inputs, outputs), bits = stack.shape, stack.values.dtype.bitwidth

    def values() -> Array:
        return unsigned(array_of(stack.values).swapaxes(1, 2), bits)

    blocks = (stack.scales.shape.numpy()[1],) if bits == 4 else ()
    return (
        derived(edit, values, ir.DataType.UINT8, (count, outputs, inputs * bits // 8)),
        derived(
            edit, lambda: array_of(stack.scales).swapaxes(1, 2), FLOAT, (count, outputs, *blocks)
        ),
    )


def fuse_routed_experts(model: ir.Model) -> None:
    """Replace RoutedExperts with MoE or QMoE, for the CUDA provider."""
    for node in nodes_of(model, "RoutedExperts"):
        edit = Editor(node)
        x, weights, gate_up, down = inputs_of(node)
        stacks = [*filter(None, map(StoredQuantized.from_value, (gate_up, down)))]
        dtype = stacks[0].scales.dtype if stacks else gate_up.dtype
        scores = edit("Cast", _scores(edit, weights), to=dtype)
        if stacks:
            mixed = _quantized(edit, node, x, scores, *stacks)
        else:
            mixed = edit("com.microsoft::MoE", x, scores, gate_up, None, down, **routing_of(node))
        total = edit("ReduceSum", weights, edit.constant([-1]))
        edit.replace([edit("Cast", edit("Mul", edit("Cast", mixed, to=FLOAT), total), to=dtype)])


def _scores(edit: Editor, weights: ir.Value) -> ir.Value:
    """The logarithms of the routing weights, which the op's softmax turns back into weights.

    They must be 16-bit. Taken relative to the largest weight, they are near zero where it matters,
    and lose less than rounding the weights themselves would.
    """
    rows = edit("Flatten", weights, axis=2)
    least = edit.constant(_LEAST_RATIO, FLOAT)
    largest = edit("Max", edit("ReduceMax", rows, edit.constant([-1])), least)
    return edit("Log", edit("Max", edit("Div", rows, largest), least))


def _quantized(
    edit: Editor, node: ir.Node, x: ir.Value, scores: ir.Value, *stacks: StoredQuantized
) -> ir.Value:
    gate_up, down = stacks
    _, inner, width = down.shape
    inner, spare = round_up(inner, _TILE), -width % _TILE
    mixed = edit(
        "com.microsoft::QMoE",
        edit.padded(x, spare),
        scores,
        *_packed_for_cuda(edit, gate_up, 2 * inner, width + spare),
        None,
        *_packed_for_cuda(edit, down, width + spare, inner),
        **routing_of(node),
        **_encoding_of(down),
        weights_prepacked=0,  # or CUDA would take them to be in CUTLASS's layout
    )
    return edit.front(mixed, width, spare)


def _packed_for_cuda(
    edit: Editor, stack: StoredQuantized, outputs: int, inputs: int
) -> tuple[ir.Value, ir.Value]:
    count, bits = stack.shape[0], stack.values.dtype.bitwidth
    blocks = stack.scales.shape.numpy()[1]  # 4-bit experts need no padding

    def by_output(tensor: ir.TensorProtocol, columns: int) -> Array:
        return zero_padded(array_of(tensor).swapaxes(1, 2), (count, outputs, columns))

    def values() -> Array:
        return unsigned(by_output(stack.values, inputs), bits)

    scales_shape = (count, outputs, blocks) if bits == 4 else (count, outputs)
    return (
        derived(edit, values, ir.DataType.UINT8, (count, outputs, inputs * bits // 8)),
        derived(edit, lambda: by_output(stack.scales, blocks), stack.scales.dtype, scales_shape),
    )
