"""Traces each distinct block once, without weights, and copies it into the portable graph."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common
from torch.export import ExportedProgram

from mmexport.export.lowering.editing import OWN_DOMAIN
from mmexport.export.portable.adapter_inputs import add_adapters
from mmexport.export.portable.qdq import insert_qdq
from mmexport.graphs.blocks import Block, Step, weights_of
from mmexport.graphs.torch_backend import torch_dtype
from mmexport.runtime.bundle.components import Component, Port
from mmexport.runtime.enums import Precision

# The newest opset that ONNX Runtime 1.23, the last release for Python 3.10, reads.
OPSET = 23
IR_VERSION = 11

# Sizes are distinct and above 1, or torch would equate two axes, or treat an axis as constant.
# The patch count divides by the square of any merge size up to 6.
_EXAMPLE_SIZES = {
    "batch": 2,
    "sequence": 3,
    "items": 5,
    "media": 7,
    "context": 11,
    "windows": 13,
    "bands": 17,
    "tokens": 19,
    "patches": 7200,
}

_run_decompositions = ExportedProgram.run_decompositions


class _Positional(torch.nn.Module):
    """Gives every block the same signature, which `dynamic_shapes` must mirror."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.block = block

    def forward(self, inputs: list[torch.Tensor]) -> object:
        return self.block(*inputs)


def trace(block: Block, precision: Precision) -> ir.Graph:
    """Trace a block to a graph whose inputs are the block's, then its parameters in order."""
    _keep_operator_table()
    examples, dynamic_axes, sizes = [], [], {**_EXAMPLE_SIZES, **block.example_sizes}
    for spec in block.inputs.values():
        shape = [sizes[axis] if isinstance(axis, str) else axis for axis in spec.shape]
        dtype = torch_dtype(spec.dtype or precision.dtype)
        examples.append(torch.empty(shape, dtype=dtype, device="meta"))
        dynamic_axes.append({n: axis for n, axis in enumerate(spec.shape) if isinstance(axis, str)})
    with _quiet(), patch.object(ExportedProgram, "run_decompositions", _decompose_if_needed):
        session = torch.onnx.export(
            _Positional(block.to(torch_dtype(precision.dtype))).eval(),
            (examples,),
            dynamic_shapes=(dynamic_axes,),
            opset_version=OPSET,
            dynamo=True,
            optimize=False,  # keeps the parameters' names
            verbose=False,
        )
    assert session is not None
    graph = session.model.graph
    for name, _ in block.named_parameters():
        parameter = graph.initializers.pop(f"block.{name}")
        parameter.const_value = None
        graph.inputs.append(parameter)
    onnxscript.optimizer.optimize(session.model)
    return graph


def _decompose_if_needed(program: ExportedProgram, table: Mapping[Any, Any]) -> ExportedProgram:
    """Skip decomposing, which traces again and is half of an export, if ONNX has every op."""
    aten = torch.ops.aten
    wanted = {*table, aten.mT.default, aten.unflatten.int}  # ONNX's forms of these are roundabout
    calls = [node for node in program.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    for node in calls:
        if node.target in (aten.to.dtype, aten.to.dtype_layout):
            result = node.meta["val"]
            node.target, node.args = aten._to_copy.default, node.args[:1]
            node.kwargs = {"dtype": result.dtype, "device": result.device}
    program.graph_module.recompile()
    if any(node.target in wanted or node.target._schema.is_mutable for node in calls):
        program = _run_decompositions(program, dict(table))
    return program


@cache
def _keep_operator_table() -> None:
    """Cache torch's table of ONNX operators. Rebuilding it takes half of each export's time."""
    with suppress(ImportError, AttributeError):  # a private API, needed only for speed
        from torch.onnx._internal.exporter._registration import ONNXRegistry

        ONNXRegistry.from_torchlib = staticmethod(cache(ONNXRegistry.from_torchlib))  # type: ignore[method-assign]


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter's warnings, which no user can act on, such as a missing torchvision."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


def _typed(value: ir.Value, port: Port) -> ir.Value:
    value.name = port.name
    value.type = ir.TensorType(ir.DataType.from_numpy(np.dtype(port.dtype)))
    value.shape = ir.Shape(port.shape)
    return value


def assemble(
    component: Component,
    steps: Sequence[Step],
    weights: Mapping[str, ir.TensorProtocol],
    precision: Precision,
) -> ir.Model:
    """Build a component's portable graph from its steps and stored weights."""
    values = {port.name: _typed(ir.Value(), port) for port in component.inputs}
    opsets = {"": OPSET, OWN_DOMAIN: 1}
    graph = ir.Graph(list(values.values()), [], nodes=[], opset_imports=opsets, name=component.name)
    traces: dict[Block, ir.Graph] = {}
    for step in steps:
        if step.block not in traces:
            traces[step.block] = trace(step.block, precision)
        inputs = [values[step.port_name(name)] for name in step.block.inputs]
        inputs += [_initializer(graph, weights[weight.name]) for weight in step.weights.values()]
        outputs = _stamp(graph, traces[step.block], step.name, inputs)
        ports = step.ports(step.block.outputs, precision)
        for name, port, value in zip(step.block.outputs, ports, outputs, strict=True):
            # Fully typed, since a stage may end here.
            values[port.name] = _typed(value, port)
            value.name = step.value_name(name)
    graph.outputs.extend(_typed(values[port.name], port) for port in component.outputs)
    model = ir.Model(graph, ir_version=IR_VERSION, producer_name="mmexport")
    add_adapters(model, steps)
    widths = {weight.name: weight.shape[0] for weight in weights_of(steps)}
    insert_qdq(model, weights, widths, ir.DataType.from_numpy(np.dtype(precision.dtype)))
    common.RemoveUnusedOpsetsPass()(model)
    return model


def _initializer(graph: ir.Graph, tensor: ir.TensorProtocol) -> ir.Value:
    assert tensor.name is not None
    if tensor.name not in graph.initializers:
        graph.register_initializer(ir.val(tensor.name, const_value=tensor))
    return graph.initializers[tensor.name]


def _stamp(
    graph: ir.Graph, traced: ir.Graph, prefix: str, inputs: list[ir.Value]
) -> list[ir.Value]:
    """Append a copy of `traced` to `graph`, with names prefixed by the step's name, `prefix`."""
    copies = dict(zip(traced.inputs, inputs, strict=True))
    for constant in traced.initializers.values():
        assert constant.const_value is not None
        tensor = ir.tensor(constant.const_value.numpy(), name=f"{prefix}/{constant.name}")
        copies[constant] = _initializer(graph, tensor)
    for node in traced:
        copy = ir.Node(
            node.domain,
            node.op_type,
            [None if value is None else copies[value] for value in node.inputs],
            node.attributes.values(),
            num_outputs=len(node.outputs),
            name=f"{prefix}/{node.name}",
        )
        for original, output in zip(node.outputs, copy.outputs, strict=True):
            output.name, output.type = f"{prefix}/{original.name}", original.type
            copies[original] = output
        graph.append(copy)
    return [copies[output] for output in traced.outputs]
