"""The passes for TensorRT and TensorRT-RTX, in order."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from mmexport.export.lowering.dense_experts import compute_all_experts
from mmexport.export.lowering.editing import nodes_of
from mmexport.export.lowering.primitive_attention import expand_attention, read_cache_only
from mmexport.export.lowering.primitive_layers import expand_norms, expand_rotations
from mmexport.export.lowering.trt_arithmetic import (
    accumulate_in_fp32,
    add_biases_in_fp32,
    find_best_by_groups,
)
from mmexport.export.lowering.trt_attention import use_native_cached_attention
from mmexport.export.lowering.trt_experts import compute_chosen_or_all_experts
from mmexport.export.lowering.trt_integers import look_up_words, split_into_halves
from mmexport.export.profiles import gathers_experts
from mmexport.runtime.choices import Lowering, Precision, Target
from mmexport.runtime.components import Component
from mmexport.runtime.errors import MMExportError

# The newest that TensorRT 10.3 reads. The ops that are left have only gained types since.
PRIMITIVE_OPSET, PRIMITIVE_IR_VERSION = 20, 9
# Its parser also takes INT4 blocks, which ONNX has only from these.
BLOCKS_OPSET, BLOCKS_IR_VERSION = 21, 10


def lower_for_tensorrt(
    model: ir.Model, component: Component, target: Target, lowering: Lowering, precision: Precision
) -> None:
    if gathers_experts(component, target, lowering):
        compute_chosen_or_all_experts(model)
    else:
        compute_all_experts(model)
    dtype = ir.DataType.from_numpy(np.dtype(precision.dtype))
    if not component.cache_ports:  # halves double the arithmetic, which is what limits a tower
        add_biases_in_fp32(model, dtype)
    elif lowering == Lowering.PRIMITIVE or target == Target.TENSORRT:
        split_into_halves(model)
        look_up_words(model)
    common.RemoveUnusedNodesPass()(model)
    if lowering == Lowering.PRIMITIVE:
        _check_scores(component, precision)
        _to_primitives(model, component.dimensions.head_dim, dtype)
    else:
        use_native_cached_attention(model)
    find_best_by_groups(model)
    if precision == Precision.FP16:
        accumulate_in_fp32(model)


def _check_scores(component: Component, precision: Precision) -> None:
    if precision == Precision.FP16 and (peak := component.export.score_peak) > 65504:
        raise MMExportError(
            f"the {component.name}'s attention scores reach {peak:,.0f}, and primitive ops keep "
            "them in fp16, which ends at 65,504: build the checkpoint with --dtype bf16"
        )


def _to_primitives(model: ir.Model, head_dim: int, dtype: ir.DataType) -> None:
    expand_norms(model)
    expand_rotations(model, head_dim)
    expand_attention(model, head_dim, dtype)
    read_cache_only(model, dtype)
    model.opset_imports[""], model.ir_version = PRIMITIVE_OPSET, PRIMITIVE_IR_VERSION
    if nodes_of(model, "DequantizeLinear"):
        model.opset_imports[""], model.ir_version = BLOCKS_OPSET, BLOCKS_IR_VERSION
