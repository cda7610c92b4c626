"""A decoder's 8-bit weights for TensorRT, which documents weight-only matmuls for INT4 alone.

Left as they are, it could store them at 16 bits.
"""

import numpy as np
import onnx_ir as ir

from mmexport.export.lowering.editing import Editor, inputs_of, nodes_of, producer_of
from mmexport.export.lowering.stored import Quantized, array_of, derived, seen_as
from mmexport.runtime.backends.memory import Array
from mmexport.runtime.quality import BLOCK

INT4, INT8, INT32 = ir.DataType.INT4, ir.DataType.INT8, ir.DataType.INT32


def split_into_halves(model: ir.Model) -> None:
    """A weight is 16 x high + low. So x W is [x, x] times [high; low], with two sets of scales."""
    for node in nodes_of(model, "MatMul") + nodes_of(model, "Gemm"):
        x, weight, *_ = inputs_of(node)
        stored, source = Quantized.behind(weight), x.producer()
        is_rounded = source is not None and source.op_type == "DequantizeLinear"
        if stored and stored.values.dtype == INT8 and not is_rounded:
            edit = Editor(node)
            edit.replace([_in_halves(edit, x, stored, is_table=node.op_type == "Gemm")])


def halves_of(values: Array) -> list[Array]:
    """The high and the low, each from -8 to 7."""
    raised = values + np.int8(8)
    return [raised >> 4, (raised & 15) - 8]


def _in_halves(edit: Editor, x: ir.Value, stored: Quantized, is_table: bool) -> ir.Value:
    inputs, outputs = reversed(stored.shape) if is_table else stored.shape
    spare, odd = -inputs % BLOCK, outputs % 2
    blocks = (inputs + spare) // BLOCK

    def halves() -> Array:
        values = array_of(stored.values)
        padded = np.pad(values.T if is_table else values, ((0, spare), (0, odd)))
        return np.concatenate(halves_of(padded))

    def scales() -> Array:
        low = np.broadcast_to(array_of(stored.scales), (blocks, outputs))
        return np.pad(np.concatenate([low * 16, low]), ((0, 0), (0, odd)), "edge")

    restored = edit(
        "DequantizeLinear",
        derived(edit, halves, INT4, (2 * blocks * BLOCK, outputs + odd)),
        derived(edit, scales, stored.scales.dtype, (2 * blocks, outputs + odd)),
        axis=0,
        block_size=BLOCK,
    )
    x = edit.padded(x, spare)
    return edit.front(edit("MatMul", edit("Concat", x, x, axis=-1), restored), outputs, odd)


def look_up_words(model: ir.Model) -> None:
    """A table's bytes are read as int32, four at a time, and taken apart by arithmetic."""
    for node in nodes_of(model, "Gather"):
        table, ids = inputs_of(node)
        if not (stored := Quantized.behind(table)):
            continue
        edit, (rows, width) = Editor(node), stored.shape
        view = seen_as(edit, stored.values, INT32, (rows, width // 4))
        words = edit("Gather", view, ids)
        wide, base, half = (edit.constant(each, INT32) for each in (1 << 16, 256, 128))
        # TensorRT 10 divides in fp32, so the first remainder is small, but off by whole divisors.
        # A longer chain of them takes the builder minutes.
        pairs = _digits(edit, words, edit("Mod", edit("Mod", words, wide), wide), wide, 3)
        digits = _digits(edit, pairs, edit("Mod", pairs, base), base, 4)
        signed = edit("Sub", edit("Mod", edit("Add", digits, half), base), half)
        levels = edit(
            "Cast", edit("Reshape", signed, edit.constant([0, 0, width])), to=stored.scales.dtype
        )
        own = edit("Gather", inputs_of(producer_of(table))[1], ids)
        edit.replace([edit("Mul", levels, edit("Unsqueeze", own, edit.constant([2])))])


def _digits(edit: Editor, x: ir.Value, low: ir.Value, base: ir.Value, axis: int) -> ir.Value:
    """The low and the high, along a new last axis. This quotient is exact in fp32."""
    high = edit("Div", edit("Sub", x, low), base)
    both = (edit("Unsqueeze", each, edit.constant([axis])) for each in (low, high))
    return edit("Concat", *both, axis=axis)
