"""Routed experts as plain matmuls over all of them, a block at a time.

Gathering each row's experts would need memory for rows times expert weights.
"""

import onnx_ir as ir

from mmexport.export.lowering.editing import Editor, inputs_of, nodes_of

BLOCK = 32  # experts
FLOAT = ir.DataType.FLOAT


def compute_all_experts(model: ir.Model) -> None:
    for node in nodes_of(model, "RoutedExperts"):
        edit = Editor(node)
        x, weights, gate_up, down = inputs_of(node)
        experts = _stored(gate_up).shape.numpy()[0]
        rows, shares = (edit("Flatten", each, axis=2) for each in (x, weights))
        total = None
        for first in range(0, experts, BLOCK):
            block = range(first, min(first + BLOCK, experts))
            part = edit("Cast", _block(edit, rows, shares, gate_up, down, block), to=FLOAT)
            total = part if total is None else edit("Add", total, part)
        edit.replace([edit("Reshape", edit("Cast", total, to=down.dtype), edit("Shape", x))])
        for stack in (gate_up, down):
            del model.graph.initializers[str(stack.name)]


def _block(
    edit: Editor, x: ir.Value, weights: ir.Value, gate_up: ir.Value, down: ir.Value, block: range
) -> ir.Value:
    count, (_, width, inner) = len(block), _stored(down).shape.numpy()
    first = _view(edit, gate_up, block, (count * inner * 2, width))
    pairs = edit("Reshape", edit("Gemm", x, first, transB=1), edit.constant([0, count, inner, 2]))
    gate, up = (edit("Gather", pairs, edit.constant(side), axis=3) for side in (0, 1))
    activated = edit("Mul", edit("Mul", gate, edit("Sigmoid", gate)), up)
    own = edit("Slice", weights, *(edit.constant([n]) for n in (block.start, block.stop, 1)))
    own, zero = edit("Unsqueeze", own, edit.constant([2])), edit.constant(0, FLOAT)
    weighted = edit("Mul", edit("Cast", activated, to=FLOAT), own)
    # An expert that was not chosen may have overflowed, and infinity times zero is NaN.
    weighted = edit("Where", edit("Equal", own, zero), zero, weighted)
    rows = edit("Flatten", edit("Cast", weighted, to=down.dtype), axis=1)
    # The builder folds this rearrangement of a constant away.
    second = edit("Transpose", _view(edit, down, block, (count, width, inner)), perm=[1, 0, 2])
    second = edit("Reshape", second, edit.constant([width, count * inner]))
    return edit("Gemm", rows, second, transB=1)


def _stored(stack: ir.Value) -> ir.ExternalTensor:
    assert isinstance(stack.const_value, ir.ExternalTensor)
    return stack.const_value


def _view(edit: Editor, stack: ir.Value, block: range, shape: tuple[int, ...]) -> ir.Value:
    """Some experts of a stack, where they already lie in the weights file."""
    stored = _stored(stack)
    size = stored.nbytes // stored.shape.numpy()[0]
    return edit.initializer(
        ir.ExternalTensor(
            stored.location,
            (stored.offset or 0) + block.start * size,
            len(block) * size,
            stored.dtype,
            shape=ir.Shape(shape),
            name=f"{stack.name}[{block.start}:{block.stop}]",
            base_dir=stored.base_dir,
        )
    )
