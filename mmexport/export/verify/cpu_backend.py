"""Runs a target's graphs unoptimised on the CPU, which checks the graphs but not GPU kernels."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from mmexport.export.lowering.cuda import BF16, FLOAT
from mmexport.export.lowering.editing import Editor
from mmexport.export.verify.fp4_emulation import emulate_fp4
from mmexport.runtime.backends.base import ExecutionContext, Session, Tensor, host_view
from mmexport.runtime.backends.ort import OrtBackend, OrtSession, attach
from mmexport.runtime.bundle.components import Component, Port, Stage
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.enums import Precision, Scheme, Target
from mmexport.runtime.utils import Array, version_numbers

SEGMENT_BYTES = 1 << 29

_REARRANGEMENTS = ("Cast", "DequantizeLinear", "Reshape", "Transpose")


def outdated_reason() -> str | None:
    """Why ONNX Runtime is too old, if so. 1.24 lacks TensorScatter and fails good fp16 towers."""
    if version_numbers(ort.__version__) < (1, 25):
        return f"needs onnxruntime 1.25 or newer, found {ort.__version__}"
    return None


def _is_large(bundle: Bundle, component: Component) -> bool:
    return bundle.file(component.weights).stat().st_size > 2 * SEGMENT_BYTES


@cache
def _share_one_arena() -> None:
    """Share one memory arena, since allocating a segment's weights costs more than running it."""
    memory = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    ort.create_and_register_allocator(memory, None)


class CpuCheckBackend(OrtBackend):
    """Runs a graph's own nodes on the CPU, with bf16 and FP4 as fp32, and a large one in parts."""

    def __init__(self, target: Target) -> None:
        super().__init__(target, uses_kernels=False)
        self.rounds_inputs = False
        self.identity += " without optimisations"

    def load(self, bundle: Bundle, component: Component, stage: Stage) -> Session:
        is_large = _is_large(bundle, component)
        is_native = bundle.manifest.precision != Precision.BF16 and component.scheme != Scheme.NVFP4
        if is_native and not is_large:
            return super().load(bundle, component, stage)
        graph = bundle.file(self.graph_of(stage))
        model, open_session = ir.load(graph), partial(self.open_session, bundle, component, graph)
        emulate_fp4(model)
        widen_bf16(model)
        if is_large:
            return SegmentedSession(model, SEGMENT_BYTES, open_session)
        session = open_session(ir.to_proto(model).SerializeToString())
        return OrtSession(session, self.memory, stage)

    def dtype_of(self, port: Port) -> np.dtype[Any]:
        return np.dtype(port.dtype.replace("bfloat16", "float32"))

    def session_options(self, bundle: Bundle, component: Component) -> Any:
        options = super().session_options(bundle, component)
        # Folding, prepacking or the default order would hold an fp32 copy of every weight at once.
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        options.enable_mem_pattern = False
        if any(map(partial(_is_large, bundle), bundle.manifest.components)):
            _share_one_arena()
            options.add_session_config_entry("session.use_env_allocators", "1")
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(bundle.folder)
        )
        return options


def widen_bf16(model: ir.Model) -> None:
    """Retype bf16 as fp32 for the CPU provider. Stored weights stay bf16, and are cast on use."""
    graph = model.graph
    for value in graph.inputs:
        if value.dtype == BF16:
            value.type = ir.TensorType(FLOAT)
    for node in list(graph):
        edit = Editor(node)
        for index, source in enumerate(node.inputs):
            if source is not None and source.is_initializer() and source.dtype == BF16:
                node.replace_input_with(index, edit("Cast", source, to=FLOAT))
        if node.op_type == "Cast" and node.attributes.get_int("to") == BF16:
            node.attributes["to"] = ir.AttrInt64("to", FLOAT)
        for output in node.outputs:
            if output.dtype == BF16:
                output.type = ir.TensorType(FLOAT)


def split(graph: ir.Graph, budget: int) -> Iterator[list[ir.Node]]:
    """Split a graph into segments of consecutive nodes with about `budget` bytes of weights."""
    nodes: list[ir.Node] = []
    held = 0
    for node in graph:
        size = sum(v.const_value.nbytes for v in _needs(node) if v.const_value is not None)
        # Never cut after a cast or rearranged weight, which would be copied out and in again.
        if held + size > budget and nodes and not _is_constant(nodes[-1]):
            yield nodes
            nodes, held = [], 0
        nodes.append(node)
        held += size
    yield nodes


def _needs(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, and the outer values that its subgraphs read."""
    branches = [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]
    inner = [each for branch in branches for each in branch]
    values = (value for each in (node, *inner) for value in each.inputs)
    return [value for value in values if value is not None and value.producer() not in inner]


def _is_constant(node: ir.Node) -> bool:
    if node.op_type not in _REARRANGEMENTS or (source := node.inputs[0]) is None:
        return False
    producer = source.producer()
    return source.is_initializer() or (producer is not None and _is_constant(producer))


class SegmentedSession(Session):
    """Runs a graph one segment at a time, so that only one segment's weights are in memory."""

    def __init__(self, model: ir.Model, budget: int, open_session: Callable[[bytes], Any]) -> None:
        self._model = model
        self._segments = list(split(model.graph, budget))
        self._last_use = {
            value.name: index
            for index, nodes in enumerate(self._segments)
            for node in nodes
            for value in _needs(node)
        }
        self._open_session = open_session

    def open(self, profile: str, captured: bool) -> ExecutionContext:
        return _SegmentedContext(self)

    def run(self, ports: Mapping[str, Tensor]) -> None:
        arrays = {name: host_view(tensor) for name, tensor in ports.items()}
        for index, nodes in enumerate(self._segments):
            arrays |= self._run(nodes, arrays, ports)
            arrays = {name: a for name, a in arrays.items() if self._last_use.get(name, 0) > index}

    def _run(
        self, nodes: list[ir.Node], arrays: Mapping[str, Array], ports: Mapping[str, Tensor]
    ) -> dict[str, Array]:
        inside = set(nodes)
        needed = {v: None for n in nodes for v in _needs(n) if v.producer() not in inside}
        inputs = [str(value.name) for value in needed if not value.is_initializer()]
        outputs = [
            str(value.name)
            for node in nodes
            for value in node.outputs
            if value.is_graph_output() or any(user not in inside for user in value.consumers())
        ]
        # Through the proto, since a node can belong to only one graph.
        proto = ir.to_proto(_empty_like(self._model))
        graph = proto.graph
        graph.node.extend(map(ir.to_proto, nodes))
        graph.initializer.extend(_initializer(value) for value in needed if value.is_initializer())
        graph.input.extend(ir.to_proto(_like(name, arrays[name])) for name in inputs)
        graph.output.extend(ir.to_proto(ir.Value(name=name)) for name in outputs)
        session = self._open_session(proto.SerializeToString())
        binding = session.io_binding()
        for name in inputs:
            if name in ports:
                attach(binding.bind_input, name, ports[name])
            else:
                binding.bind_cpu_input(name, arrays[name])
        for name in outputs:
            if name in ports:
                attach(binding.bind_output, name, ports[name])
            else:
                binding.bind_output(name)
        session.run_with_iobinding(binding)
        results = zip(outputs, binding.get_outputs(), strict=True)
        return {name: np.array(value.numpy()) for name, value in results if name not in ports}


class _SegmentedContext(ExecutionContext):
    def __init__(self, session: SegmentedSession) -> None:
        self._session = session

    def bind(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors

    def run(self) -> None:
        self._session.run(self._tensors)


def _empty_like(model: ir.Model) -> ir.Model:
    graph = ir.Graph([], [], nodes=[], opset_imports=model.opset_imports, name="segment")
    return ir.Model(graph, ir_version=model.ir_version, functions=list(model.functions.values()))


def _initializer(value: ir.Value) -> Any:
    assert value.const_value is not None
    tensor = ir.to_proto(value.const_value)
    tensor.name = str(value.name)
    return tensor


def _like(name: str, array: Array) -> ir.Value:
    return ir.val(name, ir.DataType.from_numpy(array.dtype), array.shape)
