"""Rewrites an fp32 graph for our own CPU kernels. What they do not cover is left as it was."""

import onnx_ir as ir
from onnx_ir.passes import common

from mmexport.export.lowering.kernels.attention import MOST_HEAD_DIM, fuse_attention
from mmexport.export.lowering.kernels.decoder_ends import fuse_cos_and_sin, fuse_scores
from mmexport.export.lowering.kernels.linear import fuse_linears
from mmexport.runtime.bundle.components import Component
from mmexport.runtime.bundle.contract import KERNELS
from mmexport.runtime.enums import Precision, Target

# ONNX Runtime's ops that give a row the same bits among any others. Its matmuls, for one, do not.
_ROW_BY_ROW = {
    *("Cast", "Concat", "Gather", "Identity", "Pad", "Reshape", "Shape", "Slice", "Split"),
    *("Squeeze", "Unsqueeze", "Where", "Abs", "Add", "GreaterOrEqual", "LessOrEqual", "Mul"),
    *("RMSNormalization", "SkipSimplifiedLayerNormalization"),
}


def takes_kernels(component: Component, target: Target, precision: Precision) -> bool:
    is_narrow = component.dimensions.head_dim <= MOST_HEAD_DIM
    return is_narrow and (target, precision) == (Target.CPU, Precision.FP32)


def use_kernels(model: ir.Model, component: Component) -> None:
    fuse_linears(model, component)
    fuse_attention(model, component.dimensions.head_dim)
    if component.cache_ports:
        fuse_cos_and_sin(model)
        fuse_scores(model, component)
    common.RemoveUnusedNodesPass()(model)


def is_batch_invariant(model: ir.Model, component: Component) -> bool:
    """Whether a decoder's lowered graph gives a token the same bits whatever shares its run."""
    is_plain = bool(component.cache_ports) and not component.state_ports
    return is_plain and all(n.domain == KERNELS or n.op_type in _ROW_BY_ROW for n in model.graph)
