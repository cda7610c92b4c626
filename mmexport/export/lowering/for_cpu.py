"""The passes for ONNX Runtime's CPU provider, in order."""

import onnx_ir as ir
from onnx_ir.passes import common

from mmexport.export.lowering.ort_attention import fuse_attention, fuse_cached_attention
from mmexport.export.lowering.ort_experts import fuse_experts
from mmexport.export.lowering.ort_integers import (
    fuse_integer_matmuls,
    restore_only_rows_in_use,
    round_small_matmuls_in_kernels,
)
from mmexport.export.lowering.ort_layers import (
    add_inside_norms,
    fold_factors_into_gated_scales,
    fold_factors_into_norms,
    rotate_inside_attention,
)
from mmexport.runtime.choices import Precision
from mmexport.runtime.components import Component


def lower_for_cpu(model: ir.Model, component: Component, precision: Precision) -> None:
    fuse_experts(model)
    restore_only_rows_in_use(model)
    if component.cache_ports:
        round_small_matmuls_in_kernels(model)
    fuse_integer_matmuls(model)
    if component.export.quantization:
        common.RemoveUnusedNodesPass()(model)
    fuse_attention(model)
    fuse_cached_attention(model)
    fold_factors_into_norms(model)
    if precision == Precision.FP32:
        rotate_inside_attention(model)
        fold_factors_into_gated_scales(model)
        if component.cache_ports:
            add_inside_norms(model)
        common.RemoveUnusedNodesPass()(model)
