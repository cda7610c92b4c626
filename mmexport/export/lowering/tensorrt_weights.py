"""Rewrites quantised matmuls into the forms that TensorRT reads without expanding the weights.

It documents weight-only matmuls only for INT4, and might store 8-bit weights at 16 bits, so those
can be split into two INT4 halves. It takes no zero points, so they become a small second matmul.
"""

import numpy as np
import onnx_ir as ir

from mmexport.export.lowering.editing import Editor, inputs_of, nodes_of, producer_of
from mmexport.export.lowering.weights import StoredQuantized, array_of, derived, halves_of, seen_as
from mmexport.runtime.bundle.contract import BLOCK
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.utils import Array

FLOAT, FP8 = ir.DataType.FLOAT, ir.DataType.FLOAT8E4M3FN
INT4, INT8, INT32 = ir.DataType.INT4, ir.DataType.INT8, ir.DataType.INT32
_MOST_IN_HALVES = 16 * 7 + 7

FP8_BLOCKS = (
    "has FP8 weights with a scale for each block, which an engine would expand in every run and so "
    "run slower than fp16: use a release with a scale for each tensor or channel, or build the "
    "checkpoint with --quantize none"
)


def rewrite_quantized_matmuls(model: ir.Model, splits_all: bool) -> None:
    """int8 in blocks is always split into halves, and other weight-only int8 if `splits_all`."""
    for node in nodes_of(model, "MatMul") + nodes_of(model, "Gemm"):
        x, weight, *_ = inputs_of(node)
        if not (stored := StoredQuantized.from_value(weight)):
            continue
        edit, source, kind = Editor(node), x.producer(), stored.values.dtype
        is_rounded = source is not None and source.op_type == "DequantizeLinear"
        if kind == FP8 and stored.block:
            raise MMExportError(f"the {model.graph.name} {FP8_BLOCKS}")
        if kind == FP8 and is_rounded and stored.scales.size > 1:
            edit.replace([_with_one_scale(edit, x, inputs_of(producer_of(weight))[0], stored)])
        elif kind == INT8 and not is_rounded and (splits_all or stored.block):
            edit.replace([_in_halves(edit, x, stored, is_table=node.op_type == "Gemm")])
        elif kind == INT4 and stored.zeros is not None:
            edit.replace([_without_zeros(edit, x, producer_of(weight), stored)])


def _with_one_scale(
    edit: Editor, x: ir.Value, values: ir.Value, stored: StoredQuantized
) -> ir.Value:
    """An FP8 matmul with one scale, followed by each output's share of it.

    The builder applies scales by output to the 16-bit result, which could overflow without any.
    """
    scales, dtype = array_of(stored.scales).astype(np.float32), stored.scales.dtype
    common = 2.0 ** np.floor(np.log2(scales.max()))  # so that the shares are exact
    product = edit("MatMul", x, edit("DequantizeLinear", values, edit.constant(common, dtype)))
    return edit("Mul", product, derived(edit, lambda: scales / common, dtype, scales.shape))


def _without_zeros(
    edit: Editor, x: ir.Value, restore: ir.Node, stored: StoredQuantized
) -> ir.Value:
    assert stored.block is not None
    restored = edit("DequantizeLinear", *inputs_of(restore)[:2], **restore.attributes)
    offsets = _offsets(edit, x, stored, stored.block, stored.shape, raised=0)
    return edit("Add", edit("MatMul", x, restored), offsets)


def _offsets(
    edit: Editor,
    x: ir.Value,
    stored: StoredQuantized,
    block: int,
    shape: tuple[int, ...],
    raised: int,
) -> ir.Value:
    """What to add to a matmul whose stored values are too low by `raised` less their zero point.

    A block's offset multiplies the sum of its inputs. That is done in fp32, which holds both.
    """
    inputs, outputs = shape

    def by_block() -> Array:
        zeros = 0 if stored.zeros is None else array_of(stored.zeros).astype(np.float32)
        offsets = (raised - zeros) * array_of(stored.scales).astype(np.float32)
        return np.broadcast_to(offsets, (inputs // block, outputs))

    blocks = edit.constant([inputs // block, block])
    split = edit("Concat", edit("Shape", x, end=-1), blocks, axis=0)
    wide = edit("Reshape", edit("Cast", x, to=FLOAT), split)
    sums = edit("ReduceSum", wide, edit.constant([-1]), keepdims=0)
    total = edit("MatMul", sums, derived(edit, by_block, FLOAT, (inputs // block, outputs)))
    return edit("Cast", total, to=stored.scales.dtype)


def _in_halves(edit: Editor, x: ir.Value, stored: StoredQuantized, is_table: bool) -> ir.Value:
    # W = 16 * high + low, so x @ W = [x, x] @ [16 * high; low].
    inputs, outputs = reversed(stored.shape) if is_table else stored.shape
    block = stored.block or BLOCK
    spare, odd = -inputs % block, outputs % 2
    blocks = (inputs + spare) // block
    # Our own weights stop where two halves do. Imported ones may not, and are then stored less 8.
    raised = 8 if array_of(stored.values).max() > _MOST_IN_HALVES else 0

    def halves() -> Array:
        values = array_of(stored.values) - np.int8(raised)  # `halves_of` undoes any wrapping
        padded = np.pad(values.T if is_table else values, ((0, spare), (0, odd)))
        return np.concatenate(halves_of(padded))

    def scales() -> Array:
        low = np.broadcast_to(array_of(stored.scales), (blocks, outputs))
        return np.pad(np.concatenate([low * 16, low]), ((0, 0), (0, odd)), "edge")

    restored = edit(
        "DequantizeLinear",
        derived(edit, halves, INT4, (2 * blocks * block, outputs + odd)),
        derived(edit, scales, stored.scales.dtype, (2 * blocks, outputs + odd)),
        axis=0,
        block_size=block,
    )
    x = edit.padded(x, spare)
    y = edit.front(edit("MatMul", edit("Concat", x, x, axis=-1), restored), outputs, odd)
    if not raised and stored.zeros is None:
        return y
    return edit("Add", y, _offsets(edit, x, stored, block, (inputs + spare, outputs), raised))


def look_up_words(model: ir.Model) -> None:
    """Gather from an int8 embedding table as int32 words, and unpack the bytes by arithmetic."""
    for node in nodes_of(model, "Gather"):
        table, ids = inputs_of(node)
        if not (stored := StoredQuantized.from_value(table)):
            continue
        edit, (rows, width) = Editor(node), stored.shape
        view = seen_as(edit, stored.values, INT32, (rows, width // 4))
        words = edit("Gather", view, ids)
        wide, base, half = (edit.constant(each, INT32) for each in (1 << 16, 256, 128))
        # TensorRT 10 divides in fp32, so the first remainder is small, but off by whole divisors.
        # A longer chain of Mod nodes takes the builder minutes.
        pairs = _digits(edit, words, edit("Mod", edit("Mod", words, wide), wide), wide, 3)
        digits = _digits(edit, pairs, edit("Mod", pairs, base), base, 4)
        signed = edit("Sub", edit("Mod", edit("Add", digits, half), base), half)
        levels = edit(
            "Cast", edit("Reshape", signed, edit.constant([0, 0, width])), to=stored.scales.dtype
        )
        own = edit("Gather", inputs_of(producer_of(table))[1], ids)
        edit.replace([edit("Mul", levels, edit("Unsqueeze", own, edit.constant([2])))])


def _digits(edit: Editor, x: ir.Value, low: ir.Value, base: ir.Value, axis: int) -> ir.Value:
    """The low and high digits of `x` in `base`, on a new last axis. Dividing is exact in fp32."""
    high = edit("Div", edit("Sub", x, low), base)
    both = (edit("Unsqueeze", each, edit.constant([axis])) for each in (low, high))
    return edit("Concat", *both, axis=axis)
