"""Lowers quantised matmuls and embeddings to ONNX Runtime's kernels, for the CPU and CUDA.

ONNX Runtime fuses DequantizeLinear and MatMul into MatMulNBits itself, which is enough on the CPU.
For CUDA we write that op, since the fusion skips bf16 and would be repeated at every load.
"""

import numpy as np
import onnx_ir as ir

from mmexport.export.lowering.editing import Editor, inputs_of, nodes_of, producer_of
from mmexport.export.lowering.weights import StoredQuantized, array_of, derived, seen_as
from mmexport.runtime.backends.compatibility import DIRECT_BATCH
from mmexport.runtime.bundle.contract import BLOCK
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.utils import Array, round_up

FLOAT, INT4, INT8, UINT8 = ir.DataType.FLOAT, ir.DataType.INT4, ir.DataType.INT8, ir.DataType.UINT8
_SMALL_MATRIX = 1 << 21
_INTEGER_MATMUL = "com.microsoft::MatMulIntegerToFloat"
_QUANTIZE = "com.microsoft::QuantizeLinear"  # ONNX Runtime 1.23 lacks opset 23's version
# MatMulNBits layouts: (inputs that share a scale, what the output count must be a multiple of).
_DIRECT_FORM = BLOCK, 8
_TILED_FORM = 32, 64  # CUTLASS's kernels, for larger batches


def unsigned(levels: Array, bits: int) -> Array:
    """Offset signed integers by half their range, and pack 4-bit ones along the last axis."""
    raised = levels.view(np.uint8) + np.uint8(1 << bits - 1)
    return raised if bits == 8 else raised[..., 0::2] | raised[..., 1::2] << 4


def restore_only_rows_in_use(model: ir.Model) -> None:
    """Avoid dequantising a whole embedding table in each run, for a lookup or for the head."""
    for node in nodes_of(model, "Gather"):
        table, ids = inputs_of(node)
        if StoredQuantized.from_value(table):
            edit, (values, scales) = Editor(node), inputs_of(producer_of(table))
            rows = edit("Cast", edit("Gather", values, ids), to=scales.dtype)
            own = edit("Unsqueeze", edit("Gather", scales, ids), edit.constant([-1]))
            edit.replace([edit("Mul", rows, own)])
    for node in nodes_of(model, "Gemm"):
        x, table, *_ = inputs_of(node)
        # The head. ONNX Runtime folds the Transpose as it loads the graph.
        if stored := StoredQuantized.from_value(table):
            edit, values = Editor(node), inputs_of(producer_of(table))[0]
            # A separate initializer: scales shared with a tied embedding would stop the fusion.
            scales = seen_as(edit, stored.scales, stored.scales.dtype, stored.scales.shape.numpy())
            restored = edit(
                "DequantizeLinear", edit("Transpose", values, perm=[1, 0]), scales, axis=1
            )
            edit.replace([edit("MatMul", x, restored)])


def round_small_matmuls_in_kernels(model: ir.Model) -> None:
    """Let MatMulNBits quantise the inputs of a decoder's small matmuls.

    The six nodes that quantise per token would take longer than the matmul. MatMulNBits rounds more
    finely, but is slower for many tokens.
    """
    drop_input_rounding(model, below=_SMALL_MATRIX)


def drop_input_rounding(model: ir.Model, below: float) -> None:
    """Make w8a8 matmuls with fewer than `below` weights weight-only."""
    for node in nodes_of(model, "MatMul"):
        if (stored := _with_rounded_input(node)) and stored.values.size < below:
            (by_peaks,) = node.successors()
            edit = Editor(by_peaks)
            edit.replace([edit("MatMul", unrounded_input(node), node.inputs[1])])
            model.graph.remove(node, safe=True)


def unrounded_input(matmul: ir.Node) -> ir.Value | None:
    """A w8a8 matmul's input from before it is divided by its peaks, or None for another matmul."""
    if not _with_rounded_input(matmul):
        return None
    x = inputs_of(matmul)[0]
    for _ in ("DequantizeLinear", "QuantizeLinear", "Div"):
        x = inputs_of(producer_of(x))[0]
    return x


def _with_rounded_input(matmul: ir.Node) -> StoredQuantized | None:
    """A matmul's quantised weights if both its operands are int8, and otherwise None."""
    x, weight = inputs_of(matmul)
    stored, source = StoredQuantized.from_value(weight), x.producer()
    is_rounded = source is not None and source.op_type == "DequantizeLinear"
    return stored if stored and stored.values.dtype == INT8 and is_rounded else None


def fuse_integer_matmuls(model: ir.Model) -> None:
    """Replace w8a8 matmuls with MatMulIntegerToFloat, on signed weights where that is exact.

    Signed weights are twice as fast with VNNI, but without it x86's kernel saturates on them. The
    graph tests that kernel on constants, and ONNX Runtime keeps one branch as it loads.
    """
    is_exact = None
    for node in nodes_of(model, "MatMul"):
        if not (stored := _with_rounded_input(node)):
            continue
        rounded, weight = inputs_of(node)
        edit, (signed, scales) = Editor(node), inputs_of(producer_of(weight))
        x, scale, _ = inputs_of(producer_of(inputs_of(producer_of(rounded))[0]))
        dtype, zero = scales.dtype, edit.constant(128, UINT8)
        if dtype != FLOAT:
            x, scale, scales = (edit("Cast", each, to=FLOAT) for each in (x, scale, scales))
        levels, is_exact = edit(_QUANTIZE, x, scale, zero), is_exact or _try_signed(edit)
        raw = seen_as(edit, stored.values, UINT8, stored.shape)
        fast = edit(_INTEGER_MATMUL, levels, signed, scale, scales, zero)
        offset = edit("BitwiseXor", raw, zero)
        safe = edit(_INTEGER_MATMUL, levels, offset, scale, scales, zero, zero)
        y = edit("If", is_exact, then_branch=_branch(fast), else_branch=_branch(offset, safe))
        edit.replace([y if dtype == FLOAT else edit("Cast", y, to=dtype)])


def _try_signed(edit: Editor) -> ir.Value:
    """Nodes that test the signed kernel for saturation. One row would use another kernel."""
    left, right = edit.constant([[255] * 4] * 2, UINT8), edit.constant([[127] * 16] * 4, INT8)
    least = edit("ReduceMin", edit("MatMulInteger", left, right), keepdims=0)
    return edit("Equal", least, edit.constant(4 * 255 * 127, ir.DataType.INT32))


def _branch(*values: ir.Value) -> ir.Graph:
    """Move the producers of `values` into an If branch that outputs the last value."""
    nodes, result = list(map(producer_of, values)), values[-1]
    assert result.graph is not None
    result.graph.remove(nodes)
    result.dtype = FLOAT
    return ir.Graph([], [result], nodes=nodes, name=result.name)


def pack_matmuls(model: ir.Model, decode_batch: int) -> None:
    """Replace int4 and int8 matmuls with MatMulNBits, for CUDA."""
    # `decode_batch` is 0 for a component that never decodes: its many tokens repay dequantising.
    most, multiple = _TILED_FORM if decode_batch > DIRECT_BATCH else _DIRECT_FORM
    for node in nodes_of(model, "MatMul") + nodes_of(model, "Gemm"):
        x, weight, *_ = inputs_of(node)
        if not (stored := StoredQuantized.from_value(weight)) or stored.values.dtype not in (
            INT4,
            INT8,
        ):
            continue
        edit, is_table = Editor(node), node.op_type == "Gemm"
        inputs, outputs = reversed(stored.shape) if is_table else stored.shape
        spare, odd = (-inputs % BLOCK, -outputs % multiple) if decode_batch else (0, 0)
        block = min(most, stored.block or most)
        if decode_batch > DIRECT_BATCH:
            _check_tiled(stored, block, decode_batch)
        y = edit(
            "com.microsoft::MatMulNBits",
            edit.padded(x, spare),
            *_packed(edit, stored, is_table, outputs + odd, round_up(inputs, BLOCK), block),
            K=inputs + spare,
            N=outputs + odd,
            bits=stored.values.dtype.bitwidth,
            block_size=block,
        )
        edit.replace([edit.front(y, outputs, odd)])


def _check_tiled(stored: StoredQuantized, block: int, decode_batch: int) -> None:
    has_zeros = stored.zeros is not None and stored.values.dtype == INT8
    if has_zeros or block < _TILED_FORM[0]:
        form = "8 bits with zero points" if has_zeros else f"groups of {block}"
        raise MMExportError(
            f"at --max-batch {decode_batch}, every token on cuda would restore "
            f"{stored.values.name}, which has {form}: use --max-batch {DIRECT_BATCH}, or --target "
            "tensorrt or tensorrt-rtx"
        )


def _packed(
    edit: Editor, stored: StoredQuantized, is_table: bool, outputs: int, inputs: int, block: int
) -> list[ir.Value]:
    """MatMulNBits' weights, scales and any zero points, a row per output."""
    bits, blocks = stored.values.dtype.bitwidth, inputs // block

    def values() -> Array:
        levels = array_of(stored.values)
        return unsigned(zero_padded(levels if is_table else levels.T, (outputs, inputs)), bits)

    def by_block(tensor: ir.TensorProtocol, count: int) -> Array:
        own = np.atleast_2d(array_of(tensor)).T  # smaller blocks repeat a scale exactly
        return zero_padded(own.repeat(blocks // own.shape[1], axis=1), (outputs, count))

    tensors = [
        derived(edit, values, UINT8, (outputs, blocks, block * bits // 8)),
        derived(
            edit, lambda: by_block(stored.scales, blocks), stored.scales.dtype, (outputs, blocks)
        ),
    ]
    if (zeros := stored.zeros) is not None:
        count = blocks + blocks % (8 // bits)
        shape = outputs, count * bits // 8
        tensors.append(derived(edit, lambda: unsigned(by_block(zeros, count), bits), UINT8, shape))
    return tensors


def zero_padded(array: Array, shape: tuple[int, ...]) -> Array:
    return np.pad(array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)])
