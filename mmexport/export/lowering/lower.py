"""Cuts a stage out of a portable graph, and rewrites it for one target."""

import onnx_ir as ir
from onnx_ir.passes import common

from mmexport.export.lowering.cpu import lower_for_cpu
from mmexport.export.lowering.cuda import attend_to_window, lower_for_cuda
from mmexport.export.lowering.editing import LAYER, OWN_DOMAIN, Editor, nodes_of
from mmexport.export.lowering.kernels import use_kernels
from mmexport.export.lowering.tensorrt import lower_for_tensorrt
from mmexport.runtime.bundle.components import Component, Port
from mmexport.runtime.enums import Lowering, Precision, Target

_LAST_ROWS, _QUERY_LENGTHS = 5, 16  # GroupQueryAttention's seqlens_k and query_seqlens


def lower(
    model: ir.Model,
    component: Component,
    target: Target,
    lowering: Lowering,
    precision: Precision,
    with_kernels: bool = False,
) -> None:
    if target == Target.CPU:
        if component.dimensions.head_dim % 8:  # which GroupQueryAttention refuses
            attend_to_window(
                model, ir.DataType.FLOAT16 if precision == Precision.FP16 else ir.DataType.FLOAT
            )
        if with_kernels:
            use_kernels(model, component)
        lower_for_cpu(model, component, precision)
    elif target == Target.CUDA:
        lower_for_cuda(model, component, precision)
    else:
        lower_for_tensorrt(model, component, target, lowering, precision)
    if context := next(iter(component.profiles.values())).get("context"):
        fix_context(model, context.max)
    common.RemoveUnusedOpsetsPass()(model)
    assert OWN_DOMAIN not in model.opset_imports


def allow_batches_of_drafts(model: ir.Model) -> bool:
    """Tell GroupQueryAttention each sequence's count of new tokens. Returns whether there is any.

    Only then does it take several tokens for each of several sequences, and only from ONNX Runtime
    1.32 on. Earlier ones refuse the graph.
    """
    counts = None
    for node in nodes_of(model, "GroupQueryAttention"):
        if counts is None:  # from the lengths, since a shape would be copied from the host
            edit, (past,) = (
                Editor(node),
                (v for v in model.graph.inputs if v.name == "past_lengths"),
            )
            later = edit("Sub", node.inputs[_LAST_ROWS], past)
            counts = edit("Add", later, edit.constant(1, ir.DataType.INT32))
        node.resize_inputs(_QUERY_LENGTHS + 1)
        node.replace_input_with(_QUERY_LENGTHS, counts)
    return counts is not None


def fix_context(model: ir.Model, rows: int) -> None:
    """Give the `context` axis of the graph's inputs and outputs a fixed size."""
    for value in (*model.graph.inputs, *model.graph.outputs):
        assert value.shape is not None
        value.shape = ir.Shape([rows if axis == "context" else axis for axis in value.shape])


def stage_graph(model: ir.Model, layers: range) -> ir.Model:
    """The subgraph of `layers`. Other steps join the layer before them, or else the first."""
    graph, layer, nodes = model.graph, 0, []
    for node in graph:
        if match := LAYER.match(str(node.name)):
            layer = int(match[1])
        if layer in layers:
            nodes.append(node)
    inside = set(nodes)
    used = dict.fromkeys(value for node in nodes for value in node.inputs if value is not None)
    inputs = [value for value in graph.inputs if value in used]
    inputs += [v for v in used if (source := v.producer()) is not None and source not in inside]
    outputs = [value for value in graph.outputs if value.producer() in inside]
    outputs += [
        value
        for node in nodes
        for value in node.outputs
        if not value.is_graph_output() and not inside.issuperset(value.consumers())
    ]
    part = ir.convenience.extract(graph, inputs, outputs)
    # Initializers are extracted in no fixed order, and the engine cache hashes the graph's bytes.
    for name in sorted(part.initializers):
        part.register_initializer(part.initializers.pop(name))
    return ir.Model(part, ir_version=model.ir_version, producer_name=model.producer_name)


def ports_of(values: list[ir.Value], component: Component) -> tuple[Port, ...]:
    known = component.ports
    return tuple(known.get(str(value.name)) or _port(value) for value in values)


def _port(value: ir.Value) -> Port:
    assert value.dtype is not None and value.shape is not None, value.name  # noqa: PT018
    shape = [axis if isinstance(axis, int) else str(axis.value) for axis in value.shape]
    return Port(name=value.name, dtype=value.dtype.numpy().name, shape=shape)
