"""Routed experts as plain matmuls over all of them, a group at a time.

Gathering each row's experts would need memory for rows times expert weights.
"""

import numpy as np
import onnx_ir as ir

from mmexport.export.lowering.editing import Editor, inputs_of, nodes_of
from mmexport.export.lowering.stored import Quantized, array_of, derived
from mmexport.runtime.backends.memory import Array
from mmexport.runtime.quality import BLOCK

GROUP = 32  # experts
FLOAT = ir.DataType.FLOAT


def compute_all_experts(model: ir.Model) -> None:
    for node in nodes_of(model, "RoutedExperts"):
        edit = Editor(node)
        x, weights, gate_up, down = inputs_of(node)
        stacks = Quantized.behind(gate_up), Quantized.behind(down)
        experts = (
            _QuantizedExperts(edit, *filter(None, stacks))
            if any(stacks)
            else _Experts(edit, gate_up, down)
        )
        rows, shares = (edit("Flatten", each, axis=2) for each in (x, weights))
        total = None
        for first in range(0, experts.count, GROUP):
            group = range(first, min(first + GROUP, experts.count))
            part = edit("Cast", _mix(edit, rows, shares, experts, group), to=FLOAT)
            total = part if total is None else edit("Add", total, part)
        edit.replace([edit("Reshape", edit("Cast", total, to=experts.dtype), edit("Shape", x))])
        for stack in () if any(stacks) else (gate_up, down):
            del model.graph.initializers[str(stack.name)]


class _Experts:
    def __init__(self, edit: Editor, gate_up: ir.Value, down: ir.Value) -> None:
        self._edit, self._gate_up, self._down, self.dtype = edit, gate_up, down, down.dtype
        self.count, self._width, self.inner = _stored(down).shape.numpy()

    def up(self, x: ir.Value, group: range) -> ir.Value:
        shape = len(group) * self.inner * 2, self._width
        return self._edit("Gemm", x, _view(self._edit, self._gate_up, group, shape), transB=1)

    def down(self, x: ir.Value, group: range) -> ir.Value:
        edit, shape = self._edit, (len(group), self._width, self.inner)
        # The builder folds this rearrangement of a constant away.
        weight = edit("Transpose", _view(edit, self._down, group, shape), perm=[1, 0, 2])
        weight = edit("Reshape", weight, edit.constant([self._width, len(group) * self.inner]))
        return edit("Gemm", edit("Flatten", x, axis=1), weight, transB=1)


class _QuantizedExperts:
    """The builder cannot rearrange quantised constants, so each group is stored as one matrix."""

    def __init__(self, edit: Editor, gate_up: Quantized, down: Quantized) -> None:
        self._edit, self._gate_up, self._down, self.dtype = edit, gate_up, down, down.scales.dtype
        self.count, self.inner, self._width = down.shape

    def up(self, x: ir.Value, group: range) -> ir.Value:
        edit, stack, outputs = self._edit, self._gate_up, len(group) * self.inner * 2

        def side_by_side(tensor: ir.TensorProtocol, *shape: int) -> ir.Value:
            return derived(
                edit, lambda: array_of(tensor, group).swapaxes(0, 1), tensor.dtype, shape
            )

        values = side_by_side(stack.values, self._width, outputs)
        if stack.values.dtype == ir.DataType.INT8:
            weight = edit("DequantizeLinear", values, side_by_side(stack.scales, outputs), axis=1)
        else:
            scales = side_by_side(stack.scales, self._width // BLOCK, outputs)
            weight = edit("DequantizeLinear", values, scales, axis=0, block_size=BLOCK)
        return edit("MatMul", x, weight)

    def down(self, x: ir.Value, group: range) -> ir.Value:
        edit, stack, spare = self._edit, self._down, -self.inner % BLOCK
        blocks = (self.inner + spare) // BLOCK

        def values() -> Array:
            return np.pad(array_of(stack.values, group), ((0, 0), (0, spare), (0, 0)))

        def scales() -> Array:
            return np.broadcast_to(array_of(stack.scales, group), (len(group), blocks, self._width))

        weight = edit(
            "DequantizeLinear",
            derived(edit, values, stack.values.dtype, (len(group) * blocks * BLOCK, self._width)),
            derived(edit, scales, self.dtype, (len(group) * blocks, self._width)),
            axis=0,
            block_size=BLOCK,
        )
        return edit("MatMul", edit("Flatten", edit.padded(x, spare), axis=1), weight)


def _mix(
    edit: Editor,
    x: ir.Value,
    weights: ir.Value,
    experts: _Experts | _QuantizedExperts,
    group: range,
) -> ir.Value:
    pairs = edit("Reshape", experts.up(x, group), edit.constant([0, len(group), experts.inner, 2]))
    own = edit("Slice", weights, *(edit.constant([n]) for n in (group.start, group.stop, 1)))
    return experts.down(gated(edit, pairs, own, experts.dtype), group)


def gated(edit: Editor, pairs: ir.Value, weights: ir.Value, dtype: ir.DataType | None) -> ir.Value:
    """SwiGLU of [rows, experts, inner, 2], times each expert's fp32 weight."""
    gate, up = (edit("Gather", pairs, edit.constant(side), axis=3) for side in (0, 1))
    activated = edit("Mul", edit("Mul", gate, edit("Sigmoid", gate)), up)
    own, zero = edit("Unsqueeze", weights, edit.constant([2])), edit.constant(0, FLOAT)
    weighted = edit("Mul", edit("Cast", activated, to=FLOAT), own)
    # An expert that was not chosen may have overflowed, and infinity times zero is NaN.
    return edit("Cast", edit("Where", edit("Equal", own, zero), zero, weighted), to=dtype)


def _stored(stack: ir.Value) -> ir.ExternalTensor:
    assert isinstance(stack.const_value, ir.ExternalTensor)
    return stack.const_value


def _view(edit: Editor, stack: ir.Value, group: range, shape: tuple[int, ...]) -> ir.Value:
    """Some experts of a stack, where they already lie in the weights file."""
    stored = _stored(stack)
    size = stored.nbytes // stored.shape.numpy()[0]
    return edit.initializer(
        ir.ExternalTensor(
            stored.location,
            (stored.offset or 0) + group.start * size,
            len(group) * size,
            stored.dtype,
            shape=ir.Shape(shape),
            name=f"{stack.name}[{group.start}:{group.stop}]",
            base_dir=stored.base_dir,
        )
    )
