"""Routed experts in two forms over one copy of their weights, of which each profile keeps one.

A few rows read only the experts that they chose. Many rows choose nearly all, so two large matmuls
compute every expert, on tensor cores. The graph gives all rows to one form and none to the other,
and the builder drops the form that a profile's bounds leave empty.
"""

import numpy as np
import onnx_ir as ir

from mmexport.export.lowering.dense_experts import gated
from mmexport.export.lowering.editing import Editor, inputs_of, nodes_of
from mmexport.export.lowering.stored import Quantized, array_of, derived, seen_as
from mmexport.export.lowering.trt_integers import halves_of
from mmexport.export.profiles import FEW_ROWS
from mmexport.runtime.backends.memory import Array
from mmexport.runtime.quality import BLOCK

FLOAT, INT4, INT8 = ir.DataType.FLOAT, ir.DataType.INT4, ir.DataType.INT8


def compute_chosen_or_all_experts(model: ir.Model) -> None:
    for node in nodes_of(model, "RoutedExperts"):
        edit = Editor(node)
        x, weights, gate_up, down = inputs_of(node)
        experts = _Experts(edit, gate_up, down)
        flat = [edit("Flatten", each, axis=2) for each in (x, weights)]
        zero, one, rows = edit.constant([0]), edit.constant([1]), edit("Shape", flat[0], end=1)
        is_many = edit("Min", edit("Div", edit("Sub", rows, one), edit.constant([FEW_ROWS])), one)
        cut = edit("Mul", rows, edit("Sub", one, is_many))
        few = (edit("Slice", each, zero, cut, zero) for each in flat)
        many = (edit("Slice", each, cut, rows, zero) for each in flat)
        chosen = node.attributes["chosen"].as_int()
        both = edit("Concat", experts.chosen(chosen, *few), experts.all(*many), axis=0)
        edit.replace([edit("Reshape", both, edit("Shape", x))])


class _Experts:
    """`up` is [experts x 2 x inner, width], and `down` [width, experts x its inputs]."""

    def __init__(self, edit: Editor, gate_up: ir.Value, down: ir.Value) -> None:
        self._edit = edit
        self._spare, self._copies = 0, 1  # how the inputs of `down` are padded, and repeated
        first, second = Quantized.behind(gate_up), Quantized.behind(down)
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
        pairs = self._reshaped(edit("Gemm", x, self._up, transB=1), 0, count, self._inner, 2)
        inner = self._widened(gated(edit, pairs, weights, self._dtype))
        flat = self._reshaped(inner, 0, count * self._down_inputs)
        return edit("Gemm", flat, self._down, transB=1)

    def chosen(self, count: int, x: ir.Value, weights: ir.Value) -> ir.Value:
        """Mul and ReduceSum read the weights where they lie. MatMul would copy them first."""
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

    def _restored_up(self, stack: Quantized) -> ir.Value:
        edit, outputs = self._edit, self._count * 2 * self._inner

        def by_output(tensor: ir.TensorProtocol, *inputs: int) -> ir.Value:
            shape = outputs, *inputs
            return derived(edit, lambda: array_of(tensor).swapaxes(1, 2), tensor.dtype, shape)

        values = by_output(stack.values, self._width)
        if stack.values.dtype == INT8:
            return edit("DequantizeLinear", values, by_output(stack.scales), axis=0)
        scales = by_output(stack.scales, self._width // BLOCK)
        return edit("DequantizeLinear", values, scales, axis=1, block_size=BLOCK)

    def _restored_down(self, stack: Quantized) -> ir.Value:
        """Each expert has its own scales, and only INT4 blocks are restored inside a matmul."""
        edit, inputs = self._edit, self._count * self._down_inputs

        def values() -> Array:
            whole = np.pad(array_of(stack.values), ((0, 0), (0, self._spare), (0, 0)))
            parts = halves_of(whole) if self._copies == 2 else [whole]
            return np.concatenate(parts, axis=1).transpose(2, 0, 1)

        def scales() -> Array:
            shape = self._count, (self._inner + self._spare) // BLOCK, self._width
            low = np.broadcast_to(array_of(stack.scales), shape)
            parts = [low * 16, low] if self._copies == 2 else [low]
            return np.concatenate(parts, axis=1).transpose(2, 0, 1)

        return edit(
            "DequantizeLinear",
            derived(edit, values, INT4, (self._width, inputs)),
            derived(edit, scales, self._dtype, (self._width, inputs // BLOCK)),
            axis=1,
            block_size=BLOCK,
        )
