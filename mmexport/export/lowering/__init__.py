"""Turning a portable graph into one target's. No pass reads or changes a weight."""

import onnx_ir as ir
from onnx_ir.passes import common

from mmexport.export.lowering.context import fix_context
from mmexport.export.lowering.dense_experts import compute_all_experts
from mmexport.export.lowering.editing import OWN_DOMAIN
from mmexport.export.lowering.ort_attention import fuse_attention, fuse_cached_attention
from mmexport.export.lowering.ort_experts import fuse_experts
from mmexport.export.lowering.trt_attention import use_native_cached_attention
from mmexport.runtime.choices import Precision, Target


def lower(model: ir.Model, target: Target, precision: Precision, cache_rows: int | None) -> None:
    if target == Target.CPU:
        fuse_experts(model)
    else:
        compute_all_experts(model)
    if target.has_engines:
        use_native_cached_attention(model)
    else:
        fuse_attention(model)
        if target == Target.CUDA and precision == Precision.FP32:
            # CUDA's GroupQueryAttention is 16-bit only. This form inlines to standard ops.
            use_native_cached_attention(model)
            common.InlinePass()(model)
        else:
            fuse_cached_attention(model)
    if cache_rows is not None:
        fix_context(model, cache_rows)
    common.RemoveUnusedOpsetsPass()(model)
    assert OWN_DOMAIN not in model.opset_imports
