"""Quantised matmuls as MatMulNBits, shaped for the CUDA kernels that multiply without restoring.

ONNX Runtime would make that op by itself, but not in bf16, and anew at every load.
"""

import numpy as np
import onnx_ir as ir

from mmexport.export.lowering.editing import Editor, inputs_of, nodes_of
from mmexport.export.lowering.ort_integers import unsigned
from mmexport.export.lowering.stored import Quantized, array_of, derived
from mmexport.runtime.backends.memory import Array
from mmexport.runtime.backends.ort_cuda_fit import DIRECT_BATCH
from mmexport.runtime.quality import BLOCK

INT4, INT8, UINT8 = ir.DataType.INT4, ir.DataType.INT8, ir.DataType.UINT8
# The inputs that share a scale, and what the outputs must be a multiple of.
_DIRECT_FORM = BLOCK, 8
_TILED_FORM = 32, 64  # CUTLASS's kernels, for larger batches


def pack_matmuls(model: ir.Model, decode_batch: int) -> None:
    """`decode_batch` is 0 for a component that never decodes: its many rows repay restoring."""
    block, multiple = _TILED_FORM if decode_batch > DIRECT_BATCH else _DIRECT_FORM
    for node in nodes_of(model, "MatMul") + nodes_of(model, "Gemm"):
        x, weight, *_ = inputs_of(node)
        if not (stored := Quantized.behind(weight)) or stored.values.dtype not in (INT4, INT8):
            continue
        edit, is_table = Editor(node), node.op_type == "Gemm"
        inputs, outputs = reversed(stored.shape) if is_table else stored.shape
        spare, odd = (-inputs % BLOCK, -outputs % multiple) if decode_batch else (0, 0)
        y = edit(
            "com.microsoft::MatMulNBits",
            edit.padded(x, spare),
            *_packed(edit, stored, is_table, outputs + odd, inputs + -inputs % BLOCK, block),
            K=inputs + spare,
            N=outputs + odd,
            bits=stored.values.dtype.bitwidth,
            block_size=block,
        )
        edit.replace([edit.front(y, outputs, odd)])


def _packed(
    edit: Editor, stored: Quantized, is_table: bool, outputs: int, inputs: int, block: int
) -> tuple[ir.Value, ir.Value]:
    """A row for each output. Scales are repeated for smaller blocks, so no weight changes."""
    bits, blocks = stored.values.dtype.bitwidth, inputs // block

    def values() -> Array:
        levels = array_of(stored.values)
        return unsigned(zero_padded(levels if is_table else levels.T, (outputs, inputs)), bits)

    def scales() -> Array:
        own = np.atleast_2d(array_of(stored.scales)).T
        return zero_padded(own.repeat(blocks // own.shape[1], axis=1), (outputs, blocks))

    return (
        derived(edit, values, UINT8, (outputs, blocks, block * bits // 8)),
        derived(edit, scales, stored.scales.dtype, (outputs, blocks)),
    )


def zero_padded(array: Array, shape: tuple[int, ...]) -> Array:
    return np.pad(array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)])
