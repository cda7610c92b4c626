"""Replaces a decoder's rotary tables, and what follows its head, by our CosSin and Scores ops.

ONNX Runtime's kernels for both give a row other bits when it has neighbours.
"""

import onnx_ir as ir

from mmexport.export.lowering.editing import Editor, inputs_of, nodes_of
from mmexport.runtime.bundle.components import Component
from mmexport.runtime.bundle.contract import KERNELS, SCORED_SLOTS

_RESULTS = "logits", "top_logits", "top_ids", "log_sum_exp", "finite"


def fuse_cos_and_sin(model: ir.Model) -> None:
    for cos, sin in zip(nodes_of(model, "Cos"), nodes_of(model, "Sin"), strict=False):
        if cos.inputs == sin.inputs:
            tables = Editor(cos).add(f"{KERNELS}::CosSin", cos.inputs, 2)
            for node, table in zip((cos, sin), tables, strict=True):
                Editor(node).replace([table])


def fuse_scores(model: ir.Model, component: Component) -> None:
    ports = {value.name: value for value in (*model.graph.inputs, *model.graph.outputs)}
    if SCORED_SLOTS not in ports:  # the stage has no head, or that of a format 1 bundle
        return
    *_, relu = nodes_of(model, "Relu")  # the head's first use of its matmul's result
    inputs = inputs_of(relu)[0], ports["penalties"], ports[SCORED_SLOTS]
    candidates = component.ports["top_ids"].shape[-1]
    results = Editor(relu).add(f"{KERNELS}::Scores", inputs, len(_RESULTS), candidates=candidates)
    for name, result in zip(_RESULTS, results, strict=True):
        old = ports[name]
        ir.convenience.replace_all_uses_with(old, result, replace_graph_outputs=True)
        result.name, result.type, result.shape = name, old.type, old.shape
