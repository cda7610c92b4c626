"""Turning a portable graph into one target's."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from mmexport.export.lowering.context import fix_context
from mmexport.export.lowering.dense_experts import compute_all_experts
from mmexport.export.lowering.editing import OWN_DOMAIN, nodes_of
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
from mmexport.export.lowering.primitive_attention import expand_attention, read_cache_only
from mmexport.export.lowering.primitive_layers import expand_norms, expand_rotations
from mmexport.export.lowering.trt_attention import use_native_cached_attention
from mmexport.export.lowering.trt_integers import look_up_words, split_into_halves
from mmexport.runtime.choices import Lowering, Precision, Target
from mmexport.runtime.components import Component
from mmexport.runtime.errors import MMExportError

# The newest that TensorRT 10.3 reads. The ops that are left have only gained types since.
PRIMITIVE_OPSET, PRIMITIVE_IR_VERSION = 20, 9
# Its parser also takes INT4 blocks, which ONNX has only from these.
BLOCKS_OPSET, BLOCKS_IR_VERSION = 21, 10


def lower(
    model: ir.Model, component: Component, target: Target, lowering: Lowering, precision: Precision
) -> None:
    if target == Target.CPU:
        fuse_experts(model)
    else:
        compute_all_experts(model)
    if lowering == Lowering.PRIMITIVE or target == Target.TENSORRT:
        split_into_halves(model)
        look_up_words(model)
    elif not target.has_engines:
        restore_only_rows_in_use(model)
    if target == Target.CPU:
        if component.cache_ports:
            round_small_matmuls_in_kernels(model)
        fuse_integer_matmuls(model)
    if component.export.quantization:
        common.RemoveUnusedNodesPass()(model)
    if lowering == Lowering.PRIMITIVE:
        _check_scores(component, precision)
        _to_primitives(model, component.dimensions.head_dim, precision)
    elif target.has_engines:
        use_native_cached_attention(model)
    else:
        fuse_attention(model)
        if target == Target.CUDA and precision == Precision.FP32:
            # CUDA's GroupQueryAttention is 16-bit only. This form inlines to standard ops.
            use_native_cached_attention(model)
            common.InlinePass()(model)
        else:
            fuse_cached_attention(model)
    if target == Target.CPU:
        fold_factors_into_norms(model)
        if precision == Precision.FP32:
            rotate_inside_attention(model)
            fold_factors_into_gated_scales(model)
            if component.cache_ports:
                add_inside_norms(model)
            common.RemoveUnusedNodesPass()(model)
    if context := next(iter(component.profiles.values())).get("context"):
        fix_context(model, context.max)
    common.RemoveUnusedOpsetsPass()(model)
    assert OWN_DOMAIN not in model.opset_imports


def _check_scores(component: Component, precision: Precision) -> None:
    if precision == Precision.FP16 and (peak := component.export.score_peak) > 65504:
        raise MMExportError(
            f"the {component.name}'s attention scores reach {peak:,.0f}, and primitive ops keep "
            "them in fp16, which ends at 65,504: build the checkpoint with --dtype bf16"
        )


def _to_primitives(model: ir.Model, head_dim: int, precision: Precision) -> None:
    dtype = ir.DataType.from_numpy(np.dtype(precision.dtype))
    expand_norms(model)
    expand_rotations(model, head_dim)
    expand_attention(model, head_dim, dtype)
    read_cache_only(model, dtype)
    model.opset_imports[""], model.ir_version = PRIMITIVE_OPSET, PRIMITIVE_IR_VERSION
    if nodes_of(model, "DequantizeLinear"):
        model.opset_imports[""], model.ir_version = BLOCKS_OPSET, BLOCKS_IR_VERSION
