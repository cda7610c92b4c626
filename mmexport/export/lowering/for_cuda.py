"""The passes for ONNX Runtime's CUDA provider, in order."""

import math

import onnx_ir as ir
from onnx_ir.passes import common

from mmexport.export.lowering.cuda_attention import (
    attend_to_window,
    fuse_tower_attention,
    group_over_window,
)
from mmexport.export.lowering.cuda_experts import fuse_routed_experts
from mmexport.export.lowering.cuda_integers import pack_matmuls
from mmexport.export.lowering.ort_integers import drop_input_rounding, restore_only_rows_in_use
from mmexport.export.lowering.ort_layers import fold_factors_into_norms
from mmexport.export.lowering.retype import pad_in_fp32
from mmexport.export.lowering.top_k import find_best_by_groups
from mmexport.runtime.backends.ort_cuda_fit import decode_batch
from mmexport.runtime.choices import Precision
from mmexport.runtime.components import Component


def lower_for_cuda(model: ir.Model, component: Component, precision: Precision) -> None:
    fuse_routed_experts(model)
    drop_input_rounding(model, below=math.inf)
    pack_matmuls(model, decode_batch(component))
    restore_only_rows_in_use(model)
    if component.export.quantization:
        common.RemoveUnusedNodesPass()(model)
    fold_factors_into_norms(model)
    fuse_tower_attention(model, precision)
    if precision == Precision.FP32:  # CUDA's GroupQueryAttention is 16-bit only
        attend_to_window(model)
    else:
        group_over_window(model)
    if precision == Precision.BF16:
        pad_in_fp32(model)
    find_best_by_groups(model)
