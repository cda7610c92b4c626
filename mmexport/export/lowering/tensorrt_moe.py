"""Lowers routed experts for TensorRT: matmuls over all experts, or over a few tokens' choices.

Gathering suits only a few tokens, since it needs memory for each token's experts' weights.
"""

import numpy as np
import onnx_ir as ir

from mmexport.export.lowering.editing import Editor, inputs_of, nodes_of
from mmexport.export.lowering.weights import StoredQuantized, array_of, derived, halves_of, seen_as
from mmexport.export.plan.limits import FEW_ROWS
from mmexport.runtime.bundle.contract import BLOCK
from mmexport.runtime.utils import Array

GROUP = 32  # experts in one matmul

FLOAT, INT4, INT8 = ir.DataType.FLOAT, ir.DataType.INT4, ir.DataType.INT8


def compute_all_experts(model: ir.Model) -> None:
    for node in nodes_of(model, "RoutedExperts"):
        edit = Editor(node)
        x, weights, gate_up, down = inputs_of(node)
        stacks = StoredQuantized.from_value(gate_up), StoredQuantized.from_value(down)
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
    """Quantised experts, one matrix per group: the builder cannot rearrange such constants."""

    def __init__(self, edit: Editor, gate_up: StoredQuantized, down: StoredQuantized) -> None:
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
            scales = side_by_side(stack.scales, self._width // _block_of(stack), outputs)
            weight = edit("DequantizeLinear", values, scales, axis=0, block_size=_block_of(stack))
        return edit("MatMul", x, weight)

    def down(self, x: ir.Value, group: range) -> ir.Value:
        edit, stack, spare = self._edit, self._down, -self.inner % BLOCK
        blocks = (self.inner + spare) // (block := _block_of(stack))

        def values() -> Array:
            return np.pad(array_of(stack.values, group), ((0, 0), (0, spare), (0, 0)))

        def scales() -> Array:
            return np.broadcast_to(array_of(stack.scales, group), (len(group), blocks, self._width))

        weight = edit(
            "DequantizeLinear",
            derived(edit, values, stack.values.dtype, (len(group) * blocks * block, self._width)),
            derived(edit, scales, self.dtype, (len(group) * blocks, self._width)),
            axis=0,
            block_size=block,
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
    """SwiGLU of [tokens, experts, inner, 2], times each expert's fp32 routing weight."""
    gate, up = (edit("Gather", pairs, edit.constant(side), axis=3) for side in (0, 1))
    activated = edit("Mul", edit("Mul", gate, edit("Sigmoid", gate)), up)
    own, zero = edit("Unsqueeze", weights, edit.constant([2])), edit.constant(0, FLOAT)
    weighted = edit("Mul", edit("Cast", activated, to=FLOAT), own)
    # An expert that was not chosen may have overflowed, and infinity times zero is NaN.
    return edit("Cast", edit("Where", edit("Equal", own, zero), zero, weighted), to=dtype)


def _block_of(stack: StoredQuantized) -> int:
    """int8 has one scale for each output, which is repeated for blocks of the usual size."""
    return stack.block if stack.block and stack.values.dtype == INT4 else BLOCK


def _stored(stack: ir.Value) -> ir.ExternalTensor:
    assert isinstance(stack.const_value, ir.ExternalTensor)
    return stack.const_value


def _view(edit: Editor, stack: ir.Value, group: range, shape: tuple[int, ...]) -> ir.Value:
    """An initializer for a group of experts that points into the existing weights file."""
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


def compute_chosen_or_all_experts(model: ir.Model) -> None:
    """Emit a gathered and a dense form of the experts, over one copy of the weights.

    Many tokens choose nearly all experts, so two large matmuls compute every one, on tensor cores.
    The graph gives all tokens to one form and none to the other, and the builder drops the form
    that a profile's bounds leave empty.
    """
    for node in nodes_of(model, "RoutedExperts"):
        edit = Editor(node)
        x, weights, gate_up, down = inputs_of(node)
        experts = _GatheredExperts(edit, gate_up, down)
        flat = [edit("Flatten", each, axis=2) for each in (x, weights)]
        zero, one, rows = edit.constant([0]), edit.constant([1]), edit("Shape", flat[0], end=1)
        later = edit("Sub", edit("Shape", x, start=1, end=2), one)  # so any decode step gathers
        is_many = edit("Min", edit("Div", later, edit.constant([FEW_ROWS])), one)
        cut = edit("Mul", rows, edit("Sub", one, is_many))
        few = (edit("Slice", each, zero, cut, zero) for each in flat)
        many = (edit("Slice", each, cut, rows, zero) for each in flat)
        chosen = node.attributes["chosen"].as_int()
        both = edit("Concat", experts.chosen(chosen, *few), experts.all(*many), axis=0)
        edit.replace([edit("Reshape", both, edit("Shape", x))])


class _GatheredExperts:
    """Experts as two matrices: up, [experts x 2 x inner, width]; down, [width, all inputs]."""

    def __init__(self, edit: Editor, gate_up: ir.Value, down: ir.Value) -> None:
        self._edit = edit
        self._spare, self._copies = 0, 1  # how the inputs of `down` are padded, and repeated
        first, second = StoredQuantized.from_value(gate_up), StoredQuantized.from_value(down)
        if first and second:
            self._count, self._inner, self._width = second.shape
            self._dtype = second.scales.dtype
            self._spare, self._copies = -self._inner % BLOCK, second.values.dtype.bitwidth // 4
            self._up, self._down = self._restored_up(first), self._restored_down(second)
            return
        assert gate_up.const_value is not None and down.const_value is not None  # noqa: PT018
        self._count, self._width, self._inner = down.const_value.shape.numpy()
        self._dtype = down.const_value.dtype
        shape = self._count * 2 * self._inner, self._width
        self._up = seen_as(edit, gate_up.const_value, self._dtype, shape)
        # The builder folds this rearrangement of a constant away.
        self._down = self._reshaped(edit("Transpose", down, perm=[1, 0, 2]), self._width, -1)

    def all(self, x: ir.Value, weights: ir.Value) -> ir.Value:
        edit, count = self._edit, self._count
        # Given the same input, the builder joins this matrix to a shared expert's, as a new copy.
        both = edit("Neg", edit("Gemm", edit("Neg", x), self._up, transB=1))
        pairs = self._reshaped(both, 0, count, self._inner, 2)
        inner = self._widened(gated(edit, pairs, weights, self._dtype))
        flat = self._reshaped(inner, 0, count * self._down_inputs)
        return edit("Gemm", flat, self._down, transB=1)

    def chosen(self, count: int, x: ir.Value, weights: ir.Value) -> ir.Value:
        """Compute only the chosen experts, by Mul and ReduceSum: MatMul would copy the weights."""
        edit, inner, width = self._edit, self._inner, self._width
        own, ids = edit.add("TopK", [weights, edit.constant([count])], 2)
        up = edit("Gather", self._reshaped(self._up, self._count, 2 * inner, width), ids)
        both = self._dot(up, edit("Unsqueeze", x, edit.constant([1, 2])), [3])
        activated = gated(edit, self._reshaped(both, 0, count, inner, 2), own, self._dtype)
        by_expert = self._reshaped(self._down, width, self._count, self._down_inputs)
        down = edit("Gather", by_expert, ids, axis=1)  # [width, rows, chosen, inputs]
        return edit("Transpose", self._dot(down, self._widened(activated), [2, 3]), perm=[1, 0])

    @property
    def _down_inputs(self) -> int:
        return self._copies * (self._inner + self._spare)

    def _widened(self, x: ir.Value) -> ir.Value:
        x = self._edit.padded(x, self._spare)
        return self._edit("Concat", x, x, axis=-1) if self._copies == 2 else x

    def _dot(self, left: ir.Value, right: ir.Value, axes: list[int]) -> ir.Value:
        edit = self._edit
        product = edit("Mul", *(edit("Cast", each, to=FLOAT) for each in (left, right)))
        total = edit("ReduceSum", product, edit.constant(axes), keepdims=0)
        return edit("Cast", total, to=self._dtype)

    def _reshaped(self, x: ir.Value, *shape: int) -> ir.Value:
        return self._edit("Reshape", x, self._edit.constant(shape))

    def _restored_up(self, stack: StoredQuantized) -> ir.Value:
        edit, outputs = self._edit, self._count * 2 * self._inner

        def by_output(tensor: ir.TensorProtocol, *inputs: int) -> ir.Value:
            shape = outputs, *inputs
            return derived(edit, lambda: array_of(tensor).swapaxes(1, 2), tensor.dtype, shape)

        values = by_output(stack.values, self._width)
        if stack.values.dtype == INT8:
            return edit("DequantizeLinear", values, by_output(stack.scales), axis=0)
        scales = by_output(stack.scales, self._width // _block_of(stack))
        return edit("DequantizeLinear", values, scales, axis=1, block_size=_block_of(stack))

    def _restored_down(self, stack: StoredQuantized) -> ir.Value:
        """The down matrix in INT4 blocks, the only per-expert scaling that fuses into a matmul."""
        edit, inputs, block = self._edit, self._count * self._down_inputs, _block_of(stack)

        def values() -> Array:
            whole = np.pad(array_of(stack.values), ((0, 0), (0, self._spare), (0, 0)))
            parts = halves_of(whole) if self._copies == 2 else [whole]
            return np.concatenate(parts, axis=1).transpose(2, 0, 1)

        def scales() -> Array:
            shape = self._count, (self._inner + self._spare) // block, self._width
            low = np.broadcast_to(array_of(stack.scales), shape)
            parts = [low * 16, low] if self._copies == 2 else [low]
            return np.concatenate(parts, axis=1).transpose(2, 0, 1)

        return edit(
            "DequantizeLinear",
            derived(edit, values, INT4, (self._width, inputs)),
            derived(edit, scales, self._dtype, (self._width, inputs // block)),
            axis=1,
            block_size=block,
        )
