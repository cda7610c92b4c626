"""Turning a portable graph into one target's."""

import onnx_ir as ir
from onnx_ir.passes import common

from mmexport.export.lowering.context import fix_context
from mmexport.export.lowering.editing import OWN_DOMAIN
from mmexport.export.lowering.for_cpu import lower_for_cpu
from mmexport.export.lowering.for_cuda import lower_for_cuda
from mmexport.export.lowering.for_tensorrt import lower_for_tensorrt
from mmexport.runtime.choices import Lowering, Precision, Target
from mmexport.runtime.components import Component


def lower(
    model: ir.Model, component: Component, target: Target, lowering: Lowering, precision: Precision
) -> None:
    if target == Target.CPU:
        lower_for_cpu(model, component, precision)
    elif target == Target.CUDA:
        lower_for_cuda(model, component, precision)
    else:
        lower_for_tensorrt(model, component, target, lowering, precision)
    if context := next(iter(component.profiles.values())).get("context"):
        fix_context(model, context.max)
    common.RemoveUnusedOpsetsPass()(model)
    assert OWN_DOMAIN not in model.opset_imports
