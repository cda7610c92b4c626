"""The passes for ONNX Runtime's CUDA provider, in order."""

import onnx_ir as ir
from onnx_ir.passes import common

from mmexport.export.lowering.dense_experts import compute_all_experts
from mmexport.export.lowering.ort_attention import fuse_attention, fuse_cached_attention
from mmexport.export.lowering.ort_integers import restore_only_rows_in_use
from mmexport.export.lowering.trt_attention import use_native_cached_attention
from mmexport.runtime.choices import Precision
from mmexport.runtime.components import Component


def lower_for_cuda(model: ir.Model, component: Component, precision: Precision) -> None:
    compute_all_experts(model)
    restore_only_rows_in_use(model)
    if component.export.quantization:
        common.RemoveUnusedNodesPass()(model)
    fuse_attention(model)
    if precision == Precision.FP32:
        # CUDA's GroupQueryAttention is 16-bit only. This form inlines to standard ops.
        use_native_cached_attention(model)
        common.InlinePass()(model)
    else:
        fuse_cached_attention(model)
