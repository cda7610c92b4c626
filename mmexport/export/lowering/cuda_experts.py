"""Routed experts as CUDA's MoE and QMoE, which compute only those that were chosen."""

import onnx_ir as ir

from mmexport.export.lowering.cuda_integers import zero_padded
from mmexport.export.lowering.editing import Editor, inputs_of, nodes_of
from mmexport.export.lowering.ort_experts import routing_of
from mmexport.export.lowering.ort_integers import unsigned
from mmexport.export.lowering.stored import Quantized, array_of, derived
from mmexport.runtime.backends.memory import Array
from mmexport.runtime.quality import BLOCK

FLOAT = ir.DataType.FLOAT
_TILE = 64  # QMoE's widths must be multiples of this
_LEAST_RATIO = 1e-30  # stands for zero, so that the kernel's softmax sees no infinity


def fuse_routed_experts(model: ir.Model) -> None:
    for node in nodes_of(model, "RoutedExperts"):
        edit = Editor(node)
        x, weights, gate_up, down = inputs_of(node)
        stacks = [*filter(None, map(Quantized.behind, (gate_up, down)))]
        dtype = stacks[0].scales.dtype if stacks else gate_up.dtype
        scores = edit("Cast", _scores(edit, weights), to=dtype)
        if stacks:
            mixed = _quantized(edit, node, x, scores, *stacks)
        else:
            mixed = edit("com.microsoft::MoE", x, scores, gate_up, None, down, **routing_of(node))
        total = edit("ReduceSum", weights, edit.constant([-1]))
        edit.replace([edit("Cast", edit("Mul", edit("Cast", mixed, to=FLOAT), total), to=dtype)])


def _scores(edit: Editor, weights: ir.Value) -> ir.Value:
    """Logarithms, which the op's softmax turns back into the weights.

    They must be 16-bit. Taken relative to the largest weight, they are near zero where it matters,
    and lose less than rounding the weights themselves would.
    """
    rows = edit("Flatten", weights, axis=2)
    least = edit.constant(_LEAST_RATIO, FLOAT)
    largest = edit("Max", edit("ReduceMax", rows, edit.constant([-1])), least)
    return edit("Log", edit("Max", edit("Div", rows, largest), least))


def _quantized(
    edit: Editor, node: ir.Node, x: ir.Value, scores: ir.Value, *stacks: Quantized
) -> ir.Value:
    gate_up, down = stacks
    (_, inner, width), bits = down.shape, down.values.dtype.bitwidth
    inner, spare = inner + -inner % _TILE, -width % _TILE
    mixed = edit(
        "com.microsoft::QMoE",
        edit.padded(x, spare),
        scores,
        *_packed(edit, gate_up, 2 * inner, width + spare),
        None,
        *_packed(edit, down, width + spare, inner),
        **routing_of(node),
        **({"block_size": BLOCK} if bits == 4 else {}),
        expert_weight_bits=bits,
        weights_prepacked=0,  # or CUDA would take them to be in CUTLASS's layout
    )
    return edit.front(mixed, width, spare)


def _packed(edit: Editor, stack: Quantized, outputs: int, inputs: int) -> tuple[ir.Value, ir.Value]:
    count, bits = stack.shape[0], stack.values.dtype.bitwidth
    blocks = inputs // BLOCK if bits == 4 else 1

    def by_output(tensor: ir.TensorProtocol, columns: int) -> Array:
        return zero_padded(array_of(tensor).swapaxes(1, 2), (count, outputs, columns))

    def values() -> Array:
        return unsigned(by_output(stack.values, inputs), bits)

    scales_shape = (count, outputs, blocks) if bits == 4 else (count, outputs)
    return (
        derived(edit, values, ir.DataType.UINT8, (count, outputs, inputs * bits // 8)),
        derived(edit, lambda: by_output(stack.scales, blocks), stack.scales.dtype, scales_shape),
    )
